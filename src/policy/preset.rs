//! The presets that are built into the binary.

use super::yaml::tree::same_key;

pub struct Preset {
    pub name: &'static str,
    pub yaml: &'static str,
}

macro_rules! embed {
    ($($name:literal),*) => {
        &[$(Preset {
            name: $name,
            yaml: include_str!(concat!("../../policies/providers/", $name, ".yaml")),
        }),*]
    };
}

pub const ALL: &[Preset] = embed![
    "anthropic",
    "azure-openai",
    "bedrock",
    "gemini",
    "github",
    "openai",
    "openrouter",
    "postmark",
    "resend",
    "sendgrid",
    "slack",
    "stripe",
    "twilio",
    "vertex"
];

pub fn names() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|preset| preset.name)
}

pub fn find(name: &str) -> Option<&'static Preset> {
    ALL.iter().find(|preset| same_key(preset.name, name))
}
