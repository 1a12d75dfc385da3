//! Stores that release 0.1.0 wrote open whole: the calls that made them are repeated, and each
//! finds its record. That holds the derivation of keys still, as well as the format.
//!
//! `tests/fixtures/store-0.1.0/README.md` says how they were made. They were written with the clock
//! at the year 2100, since a policy's durations end at a year and a dead letter's at 30 days. So
//! nothing in them has expired, but no job is due either. The loaders bring due times forward,
//! which are not sealed, and change no other part of a record.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{idempotency::assert_unknown, queue::reaches, support::*};

/// Makes waiting jobs due, and ends the killed writer's lease, as 15 seconds of waiting would.
const CATCH_UP: &str = "
    local base = 'seawall:{store}:'
    for _, key in ipairs(redis.call('KEYS', base .. 'job:*')) do
      local entry = cjson.decode(redis.call('HGET', key, 'entry'))
      if entry.state < 2 then
        entry.at = 0
        local head = redis.call('HGET', key, 'head')
        head = head:gsub('\"at\":\"[^\"]*', '\"at\":\"1970-01-01T00:00:00Z')
        redis.call('HSET', key, 'entry', cjson.encode(entry), 'head', head)
        redis.call('ZADD', base .. 'due:' .. entry.upstream, 'XX', 0, key:sub(-32))
      end
    end
    redis.call('HINCRBY', base .. 'meta', 'clock', 15000)
";

#[tokio::test]
async fn a_sqlite_store_of_0_1_0_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture("sqlite")).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    let database = rusqlite::Connection::open(folder.path().join("store.db")).unwrap();
    database.execute("UPDATE jobs SET at = 0 WHERE state < 2", []).unwrap();
    drop(database);
    opens_whole("sqlite", Policy::new().store_in(folder.path())).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_store_of_0_1_0_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (_server, address) = redis_server(folder.path()).await;
    let mut commands = fs::read(fixture("redis.resp")).unwrap();
    commands.extend(redis::cmd("EVAL").arg(CATCH_UP).arg(0).get_packed_command());
    commands.extend(redis::cmd("QUIT").get_packed_command());
    let mut wire = Wire::connect(address).await;
    wire.write(commands).await.unwrap();
    wire.framing = Framing::UntilClose;
    let replies = soon("Redis to load", wire.body()).await.unwrap();
    let replies = str::from_utf8(&replies).unwrap();
    assert_eq!(replies.lines().find(|reply| reply.starts_with('-')), None);

    let store = format!("store: {{ redis: 'redis://{address}' }}");
    opens_whole("redis", Policy::new().set(&store)).await;
}

async fn opens_whole(backend: &str, policy: Policy) {
    let upstream = Upstream::always(ok("sent now"));
    let policy = policy.set(&fs::read_to_string(fixture("policy.yaml")).unwrap());
    // It only names the call for the mock.
    let policy = policy.set("defaults: { neutral_headers: [x-call] }");
    let policy = policy.env("UPSTREAM", &upstream.url()).env("SEAWALL_STORE_KEY", &"1".repeat(64));
    let recording: Value =
        serde_json::from_slice(&fs::read(fixture("calls.json")).unwrap()).unwrap();
    let (calls, locations) = (recording["calls"].clone(), recording["locations"][backend].clone());
    let old = OldStore { seawall: policy.start().await, upstream, calls, locations };
    old.seawall.metric_reaches("seawall_store_up", 1).await;

    old.delivers_what_was_waiting().await;
    old.replays_kept_answers().await;
    old.keeps_unknown_outcomes_unknown().await;
    old.reports_on_ended_jobs().await;
    assert_eq!(old.sent(), ["job-charge", "job-queued"]);
    old.lists_and_replays_dead_letters().await;
}

struct OldStore {
    seawall: Seawall,
    upstream: Upstream,
    calls: Value,
    locations: Value,
}

impl OldStore {
    async fn delivers_what_was_waiting(&self) {
        let queued = self.assert_delivered("job-queued").await;
        assert_eq!(rounds(&queued), json!([[0, "circuit_open", false], [1, null, false]]));
        // The provider keeps keys, so the lost send is repeated under its key.
        let charge = self.assert_delivered("job-charge").await;
        assert_eq!(rounds(&charge), json!([[1, "outcome_unknown", true], [1, null, false]]));

        let killed = reaches(self.status("job-killed"), "dead").await;
        assert_eq!(killed["reason"], "outcome_unknown");
        assert_eq!(rounds(&killed), json!([[1, "interrupted", true]]));
    }

    async fn replays_kept_answers(&self) {
        for name in ["bearer", "anonymous", "cookie", "bearer-and-cookie", "account", "dedupe"] {
            assert_replay(&self.call(name).await, name);
        }
        // Such a record cannot say which tenant's it is, nor which request another credential made.
        let doubtful = [
            self.call("bearer").header("x-tenant-id", "b"),
            self.call("bearer").header("cookie", "lb=1"),
            without("cookie", self.call("bearer-and-cookie")).header("cookie", "lb=2"),
        ];
        for call in doubtful {
            call.await.assert_error(422, "idempotency_conflict");
        }
        let alike = self.call("dedupe").body(r#"{"to":"ann","n":2}"#);
        assert_replay(&alike.await, "dedupe");
        self.call("bearer").body("another order").await.assert_error(422, "idempotency_conflict");
        // The key is the account's, so under another credential it is found, and conflicts.
        let rotated = without("authorization", self.call("account")).bearer("rotated").await;
        assert_twilio_error(&rotated, 422, 990_005);
    }

    async fn keeps_unknown_outcomes_unknown(&self) {
        for name in ["unknown", "pending", "job-unknown", "job-killed"] {
            assert_unknown(&self.call(name).await);
        }
    }

    async fn reports_on_ended_jobs(&self) {
        for (name, state, status) in [("job-done", "done", 201), ("job-refused", "dead", 400)] {
            let job = self.status(name).await.json();
            let answer = &job["response"];
            assert_eq!(
                json!([job["state"], job["attempts"], answer["status"], answer["body"]]),
                json!([state, 1, status, format!("answer to {name}")])
            );
            let stranger = without("authorization", self.status(name)).bearer("stranger");
            stranger.await.assert_error(404, "not_found");
        }
        for name in ["job-done", "job-queued"] {
            let repeat = self.call(name).await;
            assert_eq!((repeat.status, repeat.source()), (202, Some("replay")), "{name}");
            assert_eq!(repeat.header("location"), self.locations[name].as_str());
        }
        assert_replay(&without("prefer", self.call("job-done")).await, "job-done");
        assert_eq!(without("prefer", self.call("job-queued")).await.text(), "sent now");
    }

    async fn lists_and_replays_dead_letters(&self) {
        let look = async |path: &str| self.seawall.admin_call("GET", path).await.json();
        let mut letters = json!({});
        for line in look("/api/dlq").await["letters"].as_array().unwrap() {
            let id = line["id"].as_str().unwrap();
            let letter = look(&format!("/api/dlq/{id}")).await;
            let name = letter["correlation_id"].as_str().unwrap().strip_prefix("id-").unwrap();
            assert_eq!(letter["request"]["body"], self.calls[name]["body"]);
            letters[name] = line["reason"].clone();

            let replay = format!("dlq replay {id} --include-unknown");
            self.seawall.command(&replay).await.unwrap();
        }
        let expected = json!({
            "failed": "refused",
            "job-refused": "refused",
            "job-unknown": "outcome_unknown",
            "job-killed": "outcome_unknown",
        });
        assert_eq!(letters, expected);

        for name in ["job-refused", "job-unknown", "job-killed"] {
            self.assert_delivered(name).await;
        }
        self.upstream.has_seen(6).await;
        self.assert_sent_once("failed");
        self.seawall.metric_reaches("seawall_queue_depth", 0).await;
        assert_eq!((&look("/api/dlq").await["total"], self.upstream.count()), (&json!(0), 6));
    }

    /// The call as it was first made.
    fn call(&self, name: &str) -> Call {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let recorded = &self.calls[name];
        let headers = recorded["headers"].as_object().unwrap().iter();
        let headers = headers.map(|(name, value)| (name.clone(), text(value))).collect();
        Call { headers, ..self.seawall.post(&text(&recorded["target"])) }
            .body(text(&recorded["body"]))
    }

    fn status(&self, name: &str) -> Call {
        let credential = self.calls[name]["headers"]["authorization"].as_str().unwrap();
        self.seawall.get(self.locations[name].as_str().unwrap()).header("authorization", credential)
    }

    /// The names of the calls that reached the upstream, sorted.
    fn sent(&self) -> Vec<String> {
        let seen = self.upstream.seen();
        let mut names = Vec::from_iter(seen.iter().map(|it| it.header("x-call").unwrap().into()));
        names.sort();
        names
    }

    /// Returns the job's status.
    async fn assert_delivered(&self, name: &str) -> Value {
        let job = reaches(self.status(name), "done").await;
        assert_eq!(job["response"]["body"], "sent now");
        self.assert_sent_once(name);
        job
    }

    fn assert_sent_once(&self, name: &str) {
        let mut seen = self.upstream.seen();
        seen.retain(|it| it.header("x-call") == Some(name));
        let [seen] = &seen[..] else { panic!("{name} was sent {} times", seen.len()) };
        let call = without("prefer", self.call(name));
        let (_upstream, target) = call.target[1..].split_once('/').unwrap();
        assert_eq!((&*seen.method, &seen.target[1..]), ("POST", target));
        assert_eq!((Some(&seen.body), seen.header("prefer")), (call.body.as_ref(), None));
        for (header, value) in &call.headers {
            assert_eq!(seen.header(header), Some(&**value), "{header} of {name}");
        }
    }
}

#[track_caller]
fn assert_replay(answer: &Answer, name: &str) {
    assert_eq!(
        (answer.status, answer.source(), answer.attempts()),
        (201, Some("replay"), 0),
        "{name}"
    );
    assert_eq!(answer.header("x-answer"), Some(name));
    assert_eq!(answer.text(), format!("answer to {name}"));
}

fn rounds(job: &Value) -> Value {
    let history = job["history"].as_array().unwrap().iter();
    history.map(|round| json!([round["attempts"], round["error"], round["unknown"]])).collect()
}

fn without(header: &str, mut call: Call) -> Call {
    call.headers.retain(|(name, _)| name != header);
    call
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-0.1.0").join(name)
}

/// It is killed when dropped.
pub async fn redis_server(folder: &Path) -> (Child, SocketAddr) {
    // Another test may take a port between its choice and its use.
    for _ in 0..5 {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
        command.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut server = command.spawn().expect("this test needs redis-server on the PATH");
        let mut log = BufReader::new(server.stdout.as_mut().unwrap()).lines();
        while let Some(line) = soon("Redis to start", log.next_line()).await.unwrap() {
            if line.contains("Ready to") {
                return (server, address);
            }
        }
    }
    panic!("redis-server does not start");
}
