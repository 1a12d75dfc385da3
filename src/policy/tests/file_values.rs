//! `${file:PATH}`.

use super::*;

fn header_from(value: &str, contents: &[u8]) -> Result<String, String> {
    let folder = folder(&[("p.yaml", &api(&format!("headers: {{ a: '{value}' }}")))]);
    fs::write(folder.path().join("key"), contents).unwrap();
    let policy = load(Some(folder.path())).map_err(|problems| problems.to_string())?;
    Ok(route_for(&policy, "GET /").headers["a"].to_str().unwrap().to_owned())
}

#[test]
fn a_file_is_read_however_an_editor_saved_it() {
    for saved in
        [&b"k1"[..], b"k1\n", b" k1\r\n\r\n", b"\xef\xbb\xbfk1", b"\xff\xfek\x001\0\r\0\n\0"]
    {
        assert_eq!(header_from("Bearer ${file:key}", saved).unwrap(), "Bearer k1");
    }
    assert_eq!(header_from("${file: ./key }", b"${file:key} #").unwrap(), "${file:key} #");
    assert_eq!(header_from("$${file:key}", b"k1").unwrap(), "${file:key}");
}

#[test]
fn a_default_stands_in_only_for_a_file_that_is_missing_or_empty() {
    assert_eq!(header_from("${file:key:-d}", b"k1").unwrap(), "k1");
    assert_eq!(header_from("${file:key:-d}", b"\n").unwrap(), "d");
    assert_eq!(header_from("${file:none:-d}", b"").unwrap(), "d");
    assert_eq!(header_from("${file:-d}", b"").unwrap(), "d", "a variable named `file`");
    assert!(header_from("${file:key:-d}", b"\xff").is_err());
}

#[test]
fn a_bad_file_is_named_and_never_quoted() {
    let long = "hunter2".repeat(10_000);
    for (value, contents, expected) in [
        ("${file:none}", &b""[..], "cannot use the file none: No such file"),
        ("${file:key}", b" \n", "it is empty"),
        ("${file:.}", b"", "not a regular file"),
        ("${file:key}", long.as_bytes(), "over 64 KiB"),
        ("${file:key}", b"hunter2\xff", "not UTF-8"),
        ("${file:key}", b"hunter2\nhunter2", "headers.a"),
        ("${file:}", b"", "${file:PATH}"),
        ("${file:${DIR}/key}", b"", "${file:PATH}"),
    ] {
        let problem = header_from(value, contents).unwrap_err();
        assert!(problem.contains(expected) && !problem.contains("hunter2"), "{problem}");
    }
}

#[test]
fn a_check_shows_a_file_by_name_and_can_do_without_it() {
    let yaml = "upstreams: { api: { url: 'http://api.test/${file:key}', headers: { a: '${file:none}' } } }";
    let folder = folder(&[("p.yaml", yaml), ("key", "hunter2")]);
    let mut inspection = Inspection::new(folder.path(), true).unwrap();
    assert_eq!(inspection.notes(), ["the values that need none were left out"]);
    let shown = inspection.resolved().unwrap();
    assert!(shown.contains("${file:key}") && !shown.contains("hunter2"));
}
