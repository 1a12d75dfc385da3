use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use http::{HeaderMap, HeaderValue, StatusCode};
use tempfile::TempDir;

use super::{behaviour::Site, record::Record, sqlite::Sqlite, *};
use crate::policy::Class;

const NOW: Time = Time(1_800_000_000_000);
const MARKER: &str = "marker-secret";

impl Site for TempDir {
    async fn open(&self, max_size: u64, _now: Time) -> Box<dyn Backend> {
        Box::new(Sqlite::open(self.path(), None, max_size).unwrap().0)
    }
}

mod on_sqlite {
    crate::store::behaviour::behaviour_suite!(tempfile::tempdir().unwrap());
}

fn master(digit: &str) -> MasterKey {
    MasterKey::parse(&digit.repeat(64), "the test").unwrap()
}

fn open(folder: &Path, key: Option<MasterKey>) -> Result<Store, OpenError> {
    Sqlite::open(folder, key, 1 << 20).map(|(backend, key)| Store::new(Box::new(backend), key))
}

fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).map(read).collect()
}

fn key(store: &Store, text: &str) -> Key {
    let id = KeyId { name: store.key_name("sms", text.as_bytes()), scope: [1; 16] };
    Key {
        id,
        fingerprint: store.hash([MARKER.as_bytes()]),
        ttl: Duration::from_secs(60),
        reach: Reach::None,
        former: None,
    }
}

fn headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.append("x-twice", HeaderValue::from_static(MARKER));
    headers.append("x-twice", HeaderValue::from_bytes(b"caf\xE9").unwrap());
    headers
}

fn answer() -> StoredResponse {
    let body = format!("{MARKER}\n\0").into();
    StoredResponse { status: StatusCode::CREATED, headers: headers(), whole: true, body }
}

fn job(store: &Store, number: u8, state: JobState) -> Job {
    let rule = Some("bad_number".to_owned());
    let death = Death { reason: DeathReason::Refused, class: Class::Permanent, rule: rule.clone() };
    let (class, status) = (death.class, Some(400));
    let round = Round {
        at: NOW,
        attempts: 1,
        class,
        rule,
        status,
        error: None,
        unknown: false,
        request_id: None,
    };
    let dead = state == JobState::Dead;
    Job {
        head: JobHead {
            id: JobId([number; 16]),
            upstream: "sms".into(),
            route: "send".into(),
            state,
            queued_at: NOW,
            at: NOW,
            keep_until: dead.then_some(Time(NOW.0 + 1000)),
            death: dead.then_some(death),
        },
        ticket: FencingToken(number.into()),
        progress: JobProgress {
            address: None,
            caller: [2; 16],
            doubtful_headers: Vec::new(),
            correlation_id: MARKER.into(),
            expires: NOW,
            rounds: 1,
            sends: Default::default(),
            key: dead.then(|| key(store, "failed")),
            sending: false,
            lost_send: None,
            holds_key: None,
            history: vec![round],
            answer: Some(answer()),
            was_live: false,
            key_text: None,
            hold: None,
            resolution: None,
        },
        request: Some(StoredRequest {
            method: "POST".into(),
            host: None,
            target: format!("/{MARKER}?to={MARKER}"),
            headers: headers(),
            body: MARKER.into(),
            trailers: HeaderMap::new(),
        }),
    }
}

/// One of each kind of record. The fixture of format 1 was written by this.
async fn fill(store: &Store) {
    for (text, outcome) in [(MARKER, KeyOutcome::Happened(answer())), ("lost", KeyOutcome::Unknown)]
    {
        let (key, ticket) = (key(store, text), FencingToken::random());
        store.claim(&key, ticket, u32::MAX, NOW).await.unwrap();
        store.settle(&key, ticket, &outcome, NOW).await.unwrap();
    }
    store.insert(job(store, 1, JobState::Queued), Some(&key(store, "queued")), NOW).await.unwrap();
    store.insert(job(store, 2, JobState::Dead), None, NOW).await.unwrap();
}

async fn assert_filled(store: &Store) {
    let claim = async |text| {
        store.claim(&key(store, text), FencingToken::random(), u32::MAX, NOW).await.unwrap()
    };
    assert_eq!(claim(MARKER).await, Claimed::Kept(Kept::Answer(answer())));
    assert_eq!(claim("lost").await, Claimed::Unknown);
    assert_eq!(claim("queued").await, Claimed::Kept(Kept::Queued(JobId([1; 16]))));
    for job in [job(store, 1, JobState::Queued), job(store, 2, JobState::Dead)] {
        assert_eq!(store.job(job.head.id, true).await, Ok(Some(job)));
    }
}

#[tokio::test]
async fn records_come_back_whole_and_no_file_shows_them() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), None).unwrap();
    fill(&store).await;
    for (name, bytes) in files(folder.path()) {
        assert_eq!(memchr::memmem::find(&bytes, MARKER.as_bytes()), None, "in {name}");
        let mode = fs::metadata(folder.path().join(&name)).unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0, "others can read {name}");
    }
    drop(store);
    assert_filled(&open(folder.path(), None).unwrap()).await;
}

#[tokio::test]
async fn a_store_of_format_1_still_opens() {
    let folder = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-format-1");
    for (name, bytes) in files(&fixture) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    assert_filled(&open(folder.path(), Some(master("1"))).unwrap()).await;
}

#[tokio::test]
async fn a_refusal_to_open_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = |key| {
        let before = files(folder.path());
        let refusal = open(folder.path(), key).err().unwrap();
        assert!(files(folder.path()) == before, "{refusal}");
        refusal
    };
    let store = open(folder.path(), Some(master("1"))).unwrap();
    fill(&store).await;
    assert!(matches!(refusal(Some(master("1"))), OpenError::InUse(_)));
    drop(store);
    assert!(matches!(refusal(Some(master("2"))), OpenError::WrongKey(_)));
    assert!(matches!(refusal(None), OpenError::NoKey(_)));

    let stamp = folder.path().join("store.json");
    fs::write(&stamp, r#"{"format":2,"cipher":"other"}"#).unwrap();
    assert!(matches!(refusal(Some(master("1"))), OpenError::NewerFormat { found: 2, .. }));
    fs::remove_file(stamp).unwrap();
    assert!(refusal(Some(master("1"))).to_string().contains("store.json is missing"));
}

#[test]
fn a_record_opens_only_unchanged_in_its_place_under_its_key() {
    let record = Kept::Answer(answer());
    let sealed = record.clone().seal(&master("1"), b"here").unwrap();
    assert_eq!(Kept::open(&master("1"), b"here", sealed.clone()), Ok(record));
    assert_eq!(Kept::open(&master("1"), b"there", sealed.clone()), Err(Error::Damaged));
    assert_eq!(Kept::open(&master("2"), b"here", sealed.clone()), Err(Error::Damaged));
    for at in 0..sealed.len() {
        let mut changed = sealed.to_vec();
        changed[at] ^= 1;
        assert_eq!(Kept::open(&master("1"), b"here", changed.into()), Err(Error::Damaged));
        assert_eq!(Kept::open(&master("1"), b"here", sealed.slice(..at)), Err(Error::Damaged));
    }
}

#[tokio::test]
async fn an_answer_with_no_room_is_kept_without_its_body() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), None).unwrap();
    let (key, ticket) = (key(&store, "large"), FencingToken::random());
    let mut large = StoredResponse { body: vec![0; 1 << 20].into(), ..answer() };
    store.claim(&key, ticket, u32::MAX, NOW).await.unwrap();
    store.settle(&key, ticket, &KeyOutcome::Happened(large.clone()), NOW).await.unwrap();

    large.drop_body();
    let repeat = store.claim(&key, FencingToken::random(), u32::MAX, NOW).await;
    assert_eq!(repeat, Ok(Claimed::Kept(Kept::Answer(large))));
}

#[tokio::test]
async fn a_full_store_keeps_a_tiny_body() {
    let folder = tempfile::tempdir().unwrap();
    let (store, ticket) = (open(folder.path(), None).unwrap(), FencingToken::random());
    let fillers = (9..20).rev().flat_map(|power| [1 << power; 2]);
    let sizes = Vec::from_iter(fillers.chain([512; 30]).chain([513]));
    let keys = Vec::from_iter((0..sizes.len()).map(|it| key(&store, &it.to_string())));
    for key in &keys {
        store.claim(key, ticket, u32::MAX, NOW).await.unwrap();
    }
    let mut are_whole = Vec::new();
    for (key, size) in keys.iter().zip(sizes) {
        let sent = StoredResponse { body: vec![0; size].into(), ..answer() };
        store.settle(key, ticket, &KeyOutcome::Happened(sent.clone()), NOW).await.unwrap();
        let repeat = store.claim(key, FencingToken::random(), u32::MAX, NOW).await;
        are_whole.push(repeat == Ok(Claimed::Kept(Kept::Answer(sent))));
    }
    assert!(are_whole.ends_with(&[true, true, false]), "{are_whole:?}");
}
