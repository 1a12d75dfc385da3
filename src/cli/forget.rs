//! `seawall forget`

use anyhow::{bail, ensure};
use serde_json::json;

use super::{
    client::{AdminArgs, upstream_path},
    unknown,
};
use crate::{
    admin::{
        status::Status,
        upstreams::{Forget, Forgotten},
    },
    util::words::counted,
};

#[derive(clap::Args)]
pub(super) struct ForgetArgs {
    /// Without one, every upstream's remembered refusals and unanswered writes are forgotten
    upstream: Option<String>,
    /// Instead, free this idempotency key, whose outcome is unknown. Its next repeat is sent, so
    /// first make sure that the provider did not act
    #[arg(long, requires = "upstream", allow_hyphen_values = true)]
    key: Option<String>,
    #[command(flatten)]
    admin: AdminArgs,
}

pub(super) fn run(args: &ForgetArgs) -> anyhow::Result<()> {
    let admin = args.admin.connect()?;
    let upstreams = match &args.upstream {
        Some(name) => vec![name.clone()],
        None => {
            let all = admin.get::<Status>("/api/status")?.upstreams.into_iter();
            // Other replicas may remember what this one does not.
            all.map(|it| it.name).collect()
        }
    };
    let (order, mut all) = (Forget { key: args.key.clone() }, Forgotten::default());
    for upstream in upstreams {
        let one: Forgotten = admin.post(&upstream_path(&upstream, "forget"), &order)?;
        all = Forgotten {
            refusals: all.refusals + one.refusals,
            holds: all.holds + one.holds,
            keys: all.keys + one.keys,
            shared: all.shared.filter(|shared| !shared).or(one.shared),
        };
    }
    ensure!(
        all.shared != Some(false),
        "Redis is away, so only this replica has forgotten; try again when it is back"
    );
    if let Some(key) = args.key.as_ref().filter(|_| all.keys == 0) {
        let near = unknown::known_as(&admin, key, args.upstream.as_deref())?;
        ensure!(
            near.is_empty(),
            "no key was freed, but these may be meant. Give one's ID to `seawall unknown resolve`:\n{}",
            unknown::entries(near)
        );
        bail!(
            "no call with this key has an unknown outcome, which does not show that it succeeded: \
             `seawall unknown list` has the keys as they were sent. A key with an answer is kept \
             until it expires"
        );
    }
    args.admin.print(json!(all), |Forgotten { refusals, holds, keys, .. }| match (keys, holds) {
        (0, 0) => format!("Forgot {}.\n", counted(refusals, "remembered refusal")),
        (0, _) => format!(
            "Forgot {} and {}.\n",
            counted(refusals, "remembered refusal"),
            counted(holds, "unanswered write")
        ),
        _ => format!("Freed {}. The next repeat will be sent.\n", counted(keys, "key")),
    })
}
