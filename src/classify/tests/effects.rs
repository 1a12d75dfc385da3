use super::*;
use crate::policy::Effect;

fn effect(route: &Route, pairs: &[(&str, &str)], body: Option<&str>) -> Effect {
    let (target, headers) = ("/".parse().unwrap(), headers(pairs));
    RequestView::new(route, &Method::POST, &target, &headers, body.map(str::as_bytes)).effect()
}

#[track_caller]
fn check(provider: &str, path: &str, harmless: &[&str], writes: &[&str]) {
    let route = route(&format!("provider: {provider}"), path);
    for (bodies, expected) in [(harmless, Effect::None), (writes, Effect::Write)] {
        for body in bodies {
            assert_eq!(effect(&route, &[], Some(body)), expected, "{path} {body}");
        }
    }
}

#[test]
fn a_response_is_a_write_unless_its_tools_and_items_are_known_to_be_harmless() {
    let harmless = [
        r#"{"input":"Hi","conversation":null,"background":false,"tools":null}"#,
        r#"{"tools":[{"type":"function","parameters":{"type":"object"}},{"type":"web_search"}]}"#,
        r#"{"tools":[{"type":"web_search_preview_2025_03_11"},{"type":"file_search"}]}"#,
        r#"{"tools":[{"type":"shell","environment":{"type":"local"}}]}"#,
        r#"{"tools":[{"type":"namespace","tools":[{"type":"function"}]}]}"#,
        r#"{"input":[{"role":"user","content":"\"type\":\"mcp\""},{"type":"function_call"}]}"#,
        r#"{"input":[{"type":"additional_tools","tools":[{"type":"function"}]}]}"#,
    ];
    let writes = [
        r#"{"input":"a","conversation":{"id":"conv_1"}}"#,
        r#"{"background":true}"#,
        r#"{"tools":[{"type":"function"},{"type":"mcp","server_label":"a"}]}"#,
        r#"{"tools":[{"type":"code_interpreter","container":"c"}]}"#,
        r#"{"tools":[{"type":"shell","environment":{"type":"container_auto"}}]}"#,
        r#"{"tools":[{"type":"shell"}]}"#,
        r#"{"tools":[{"type":"web_search_and_buy"}]}"#,
        r#"{"tools":[{"name":"of no type"}]}"#,
        r#"{"tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]}"#,
        r#"{"input":[{"type":"additional_tools","tools":[{"type":"mcp"}]}]}"#,
        r#"{"input":[{"type":"tool_search_output","tools":[{"type":"new"}]}]}"#,
        r#"{"input":[{"type":"mcp_approval_response","approve":true}]}"#,
    ];
    check("openai", "/v1/responses", &harmless, &writes);
    check("azure-openai", "/openai/v1/responses", &harmless, &writes);
    let cautious = "provider: openai, routes: [{ name: responses, effect: write }]";
    assert_eq!(effect(&route(cautious, "/v1/responses"), &[], Some("{}")), Effect::Write);
}

#[test]
fn a_chat_call_is_a_write_if_it_has_a_tool_that_is_not_a_function() {
    let harmless = [r#"{"tools":[{"type":"function","function":{"name":"f"}}]}"#, "{}", ""];
    let writes = [r#"{"tools":[{"type":"mcp"}]}"#, r#"{"tools":[{"mcpServers":[]}]}"#];
    check("openai", "/v1/chat/completions", &harmless, &writes);
    check("azure-openai", "/openai/deployments/d/chat/completions", &harmless, &writes);
    check("gemini", "/v1beta/openai/chat/completions", &harmless, &writes);
}

#[test]
fn a_dated_tool_is_known_by_its_stem() {
    let harmless = [
        r#"{"tools":[{"name":"f","input_schema":{"type":"object"}}],"mcp_servers":[]}"#,
        r#"{"tools":[{"type":"bash_20250124"},{"type":"web_search_20290101"}],"container":null}"#,
    ];
    let writes = [
        r#"{"mcp_servers":[{"type":"url"}]}"#,
        r#"{"container":"c"}"#,
        r#"{"tools":[{"type":"mcp_toolset"}]}"#,
        r#"{"tools":[{"type":"code_execution_20250825"}]}"#,
        r#"{"tools":[{"type":"bash_hosted_20290101"}]}"#,
        r#"{"messages":[{"content":[{"tool":{"definition":{"type":"mcp_toolset"}}}]}]}"#,
    ];
    check("anthropic", "/v1/messages", &harmless, &writes);
}

#[test]
fn a_tool_may_be_known_by_its_keys() {
    let harmless = [
        r#"{"tools":[{"functionDeclarations":[{"name":"f"}]},{"google_search":{}}]}"#,
        r#"{"tools":{"googleSearch":{},"mcpServers":null}}"#,
    ];
    let writes = [
        r#"{"tools":[{"googleSearch":{},"mcpServers":[{}]}]}"#,
        r#"{"tools":[{"mcp_servers":[{}]}]}"#,
        r#"{"tools":{"newTool":{}}}"#,
        r#"{"cachedContent":"cachedContents/1"}"#,
    ];
    for action in ["generateContent", "streamGenerateContent"] {
        check("gemini", &format!("/v1beta/models/m:{action}"), &harmless, &writes);
    }
}

#[test]
fn a_body_that_cannot_be_read_for_sure_is_a_write() {
    let unreadable = [
        "not JSON",
        r#"{"tools":[{"type":"function"}],"messages":["#,
        r#"{"tools":[],"tools":[{"type":"mcp"}]}"#,
        r#"{"tools":[{"type":"function","type":"mcp"}]}"#,
        r#"{"t\u006fols":[{"type":"mcp"}]}"#,
        r#"{"tools":[]}{"tools":[{"type":"mcp"}]}"#,
        r#"{"tools":["mcp"]}"#,
    ];
    check("openai", "/v1/chat/completions", &[], &unreadable);
    check("anthropic", "/v1/messages", &[], &[r#"{"container":null,"container":"c"}"#]);
    let chat = route("provider: openai", "/v1/chat/completions");
    assert_eq!(effect(&chat, &[], None), Effect::Write);
    assert_eq!(effect(&chat, &[("content-encoding", "br")], Some("{}")), Effect::Write);
}

#[test]
fn a_graphql_call_is_a_write_unless_it_has_only_queries() {
    let deep = format!(r#"{{"query":"{}{}"}}"#, "{a".repeat(10_000), "}".repeat(10_000));
    let reads = [
        r#"{"query":"{ viewer { login } }"}"#,
        r##"{"query":"# no mutation\nquery A { ...F mutation(a: \"mutation\") } fragment F on Q { a }"}"##,
    ];
    let writes = [
        r#"{"query":"mutation { a }"}"#,
        r#"{"query":"\u006dutation { a }"}"#,
        r#"{"query":"query A { a } mutation B { b }","operationName":"A"}"#,
        r#"{"query":"subscription { a }"}"#,
        r#"{"query":"{ a }","query":"mutation { a }"}"#,
        r#"{"query":"{ a "}"#,
        r#"{"query":""}"#,
        r#"{"id":"a stored document"}"#,
        r#"[{"query":"{ a }"}]"#,
        &deep,
    ];
    check("github", "/graphql", &reads, &writes);
}

#[test]
fn a_plain_query_to_the_usual_graphql_path_is_a_read_with_no_setting() {
    let effect_at = |keys, target: &str, body: &str| {
        let (route, target, headers) = (route(keys, "/"), target.parse().unwrap(), headers(&[]));
        RequestView::new(&route, &Method::POST, &target, &headers, Some(body.as_bytes())).effect()
    };
    let query = r#"{"query":"query A { a }","operationName":"A","variables":{"id":1}}"#;
    for target in ["/graphql", "/v1/graphql/", "/admin/api/graphql.json"] {
        assert_eq!(effect_at("", target, query), Effect::None, "{target}");
    }
    for (keys, target, body) in [
        ("", "/graphql", r#"{"query":"mutation { a }"}"#),
        ("", "/graphql", r#"{"query":"{ a }","documentId":"1"}"#),
        ("", "/graphql", r#"{"extensions":{"persistedQuery":{}}}"#),
        ("", "/graphql", r#"[{"query":"{ a }"}]"#),
        ("", "/graphql", ""),
        ("", "/graphql?query=mutation%7Ba%7D&to=/graphql", query),
        ("", "/saved-searches", query),
        ("effect: write", "/graphql", query),
        ("write_if: json.variables", "/graphql", query),
    ] {
        assert_eq!(effect_at(keys, target, body), Effect::Write, "{keys} {target} {body}");
    }
}
