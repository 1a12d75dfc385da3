//! Names that are taken for a credential's, whether or not `identity` lists them.

pub const SECRET_WORDS: [&str; 11] = [
    "auth",
    "cookie",
    "credential",
    "key",
    "passw",
    "passwd",
    "password",
    "secret",
    "session",
    "signature",
    "token",
];

pub fn sounds_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}
