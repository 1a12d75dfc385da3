//! Which upstream each base URL variable is to point at.

use std::collections::{BTreeMap, HashSet};

use crate::policy::{Policy, Upstream};

/// What becomes of one of an upstream's `sdk_env`.
#[derive(Debug, PartialEq)]
pub enum Choice<'p> {
    Set,
    /// The app's own value names another server, whose keys must not go to this one.
    PointsElsewhere,
    /// This variable of `sdk_env_unless` is set.
    Unless(&'p str),
    /// This other upstream has as good a claim to it, or a better one.
    Contested(&'p str),
}

/// `given` reads the environment that seawall was started in.
pub fn choose<'p>(
    policy: &'p Policy,
    given: impl Fn(&str) -> Option<String>,
) -> Vec<(&'p Upstream, &'p str, Choice<'p>)> {
    let routes = || policy.upstreams.iter().flat_map(|upstream| &upstream.routes);
    let members = routes().flat_map(|route| &route.pool).flat_map(|pool| pool.members.iter());
    let spares = routes().flat_map(|route| route.fallbacks.iter()).filter_map(|it| it.spare());
    let behind_another: HashSet<&str> =
        members.map(|member| &member.relay).chain(spares).map(|relay| &*relay.upstream).collect();
    let rank = |upstream: &Upstream| {
        let is_namesake = upstream.provider.as_deref().is_none_or(|name| name == &*upstream.name);
        (!behind_another.contains(&*upstream.name), is_namesake, !upstream.hosts_replaced)
    };

    let mut claims: BTreeMap<&str, Vec<&Upstream>> = BTreeMap::new();
    for upstream in &policy.upstreams {
        upstream.sdk.env.iter().for_each(|name| claims.entry(name).or_default().push(upstream));
    }
    claims.values_mut().for_each(|rivals| rivals.sort_by_key(|it| std::cmp::Reverse(rank(it))));

    let choice = |upstream: &'p Upstream, variable: &str| {
        let is_rival = |it: &&&Upstream| it.name != upstream.name && rank(it) >= rank(upstream);
        let is_set = |name: &&String| given(name).is_some() || claims.contains_key(name.as_str());
        if let Some(rival) = claims[variable].iter().find(is_rival) {
            Choice::Contested(&rival.name)
        } else if let Some(name) = upstream.sdk.env_unless.iter().find(is_set) {
            Choice::Unless(name)
        } else if given(variable).is_some_and(|value| !may_replace(&value, upstream)) {
            Choice::PointsElsewhere
        } else {
            Choice::Set
        }
    };
    let all =
        policy.upstreams.iter().flat_map(|it| it.sdk.env.iter().map(move |name| (&**it, name)));
    all.map(|(upstream, name)| (upstream, name.as_str(), choice(upstream, name))).collect()
}

/// True if the policy says where these calls go, or if they would go to the same place.
fn may_replace(value: &str, upstream: &Upstream) -> bool {
    let url = upstream.url();
    let scheme = if url.https { "https" } else { "http" };
    let same = format!("{scheme}://{}{}{}", url.authority, url.base_path, upstream.sdk_path);
    upstream.hosts_replaced
        || upstream.routes.iter().any(|route| route.pool.is_some())
        || value.trim().trim_end_matches('/').eq_ignore_ascii_case(&same)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes(upstreams: &str, given: &[(&str, &str)]) -> String {
        let policy = crate::policy::parse(&format!("upstreams: {{ {upstreams} }}")).unwrap();
        let given = |name: &str| given.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let choices = choose(&policy, given).into_iter();
        Vec::from_iter(choices.map(|(up, _, choice)| format!("{} {choice:?}", up.name))).join(", ")
    }

    const OPENAI: &str = "openai: { provider: openai }";
    const OTHER: &str = "{ provider: openai, url: 'https://llm.invalid' }";

    #[test]
    fn a_value_that_names_another_server_is_replaced_only_if_the_policy_says_where_to() {
        let with = |upstreams, value| outcomes(upstreams, &[("OPENAI_BASE_URL", value)]);
        assert_eq!(with(OPENAI, "https://api.openai.com/v1/"), "openai Set");
        assert_eq!(with(OPENAI, "https://llm.invalid/v1"), "openai PointsElsewhere");
        assert_eq!(with(&format!("llm: {OTHER}"), "https://old.invalid/v1"), "llm Set");
    }

    #[test]
    fn of_several_upstreams_the_pool_or_the_namesake_gets_the_variable_and_in_a_tie_none() {
        assert_eq!(
            outcomes(&format!("llm: {OTHER}, {OPENAI}"), &[]),
            r#"llm Contested("openai"), openai Set"#
        );
        assert_eq!(
            outcomes(&format!("{OPENAI}, llm: {{ pool: [openai] }}"), &[]),
            r#"openai Contested("llm"), llm Set"#
        );
        assert_eq!(
            outcomes(&format!("a: {OTHER}, b: {OTHER}"), &[]),
            r#"a Contested("b"), b Contested("a")"#
        );
    }

    #[test]
    fn a_preset_that_extends_another_does_not_take_its_variable() {
        assert_eq!(outcomes("router: { provider: openrouter }", &[]), "");
    }

    #[test]
    fn azures_client_is_not_pointed_at_openai() {
        let unless = r#"openai Unless("AZURE_OPENAI_ENDPOINT")"#;
        assert_eq!(outcomes(OPENAI, &[("AZURE_OPENAI_ENDPOINT", "https://a.invalid")]), unless);
        let both =
            format!("{OPENAI}, azure: {{ provider: azure-openai, url: 'https://a.invalid' }}");
        assert_eq!(outcomes(&both, &[]), format!("{unless}, azure Set"));
    }
}
