//! Lets a front end that `allow.origins` lists read seawall's answers.

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header::*, request::Parts};

use super::Body;

/// The answer to a browser's preflight, which is seawall's to give and not the provider's.
pub fn preflight(request: &Parts) -> Option<Response<Body>> {
    let method = request.headers.get(ACCESS_CONTROL_REQUEST_METHOD);
    let method = method.filter(|_| request.method == Method::OPTIONS)?;
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, method.clone());
    if let Some(names) = request.headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    Some(response)
}

pub fn allow(headers: &mut HeaderMap, origin: HeaderValue) {
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(VARY, ORIGIN.into());
}
