//! Tests the OpenAPI document and the web page.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_declared_field_is_read_and_every_route_is_declared() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "");
    let document: Value = serde_json::from_str(&server.get("/openapi.json").1).unwrap();
    let schemas = &document["components"]["schemas"];
    let routes = [
        (CHAT, "ChatRequest", ""),
        (CHAT_BATCH, "ChatBatchRequest", ""),
        (COMPLETIONS, "CompletionRequest", ""),
        (GENERATE, "GenerateRequest", ""),
        (RESPONSES, "ResponsesRequest", ""),
        (MESSAGES, "MessagesRequest", ""),
    ];
    let mut checked = 0;
    for (route, name, inside) in routes.into_iter().chain([(GENERATE, "GenerateRequest", "/sampling_params")]) {
        let example = &schemas[name]["examples"][0];
        server.post(route, example);
        for field in
            schemas[if inside.is_empty() { name } else { "SamplingParams" }]["properties"].as_object().unwrap().keys()
        {
            let mut body = example.clone();
            body.as_object_mut().unwrap().retain(|name, _| name != "max_tokens" || route == MESSAGES);
            // No field accepts -2.5, so every field that is read refuses it.
            body.pointer_mut(inside).unwrap()[field] = json!(-2.5);
            let (status, reply) = server.try_post(route, &body);
            assert!(status == 400 && reply["error"]["param"].as_str().unwrap().ends_with(field), "{name}.{field}");
            checked += 1;
        }
    }
    assert!(checked > 100);

    let (status, reply) = server.try_post("/v1/moderations", &json!({"input": "a"}));
    let routes = reply["error"]["message"].as_str().unwrap().split_once("are: ").unwrap().1.trim_end_matches('.');
    assert!(status == 404 && routes.contains(CHAT));
    for (method, path) in routes.split(", ").filter_map(|route| route.split_once(' ')) {
        let is_declared = document["paths"][path][method.to_lowercase()].is_object();
        assert_eq!(is_declared, !["/", "/page/{file}", "/openapi.json"].contains(&path), "{path}");
    }
}

#[test]
fn the_page_and_the_document_need_no_key() {
    let folder = TinyModel::random().save();
    let server = Server::start(folder.path(), "--api-key secret");
    let statuses =
        ["/", "/page/app.js", "/openapi.json", "/page/none", "/page/../v1/models"].map(|path| server.get(path).0);
    assert_eq!(statuses, [200, 200, 200, 404, 401]);
}
