//! What each path answers.

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;

use crate::logging::one_line;
use crate::metrics::{Metrics, Readiness, RouteSnapshot};
use crate::status::State;

type Response = hyper::Response<Full<Bytes>>;

/// A second line of defence: the page puts outside text only into text nodes.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'";

pub fn respond<B>(request: &Request<B>, metrics: &Metrics) -> Response {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response = line(StatusCode::METHOD_NOT_ALLOWED, "the admin port only reads");
        let allowed = HeaderValue::from_static("GET, HEAD");
        response.headers_mut().insert(header::ALLOW, allowed);
        return response;
    }
    let readiness = metrics.readiness();
    match request.uri().path() {
        "/" => ok("text/html; charset=utf-8", include_str!("page/index.html")),
        "/page.css" => ok("text/css; charset=utf-8", include_str!("page/page.css")),
        "/page.js" => ok(
            "text/javascript; charset=utf-8",
            include_str!("page/page.js"),
        ),
        "/icon.svg" => ok("image/svg+xml", include_str!("page/icon.svg")),
        "/metrics" => ok(Metrics::FORMAT, metrics.encode()),
        "/status" => status(metrics),
        "/healthz" => line(StatusCode::OK, "ok"),
        "/readyz" | "/masterz" if readiness == Readiness::Draining => {
            line(StatusCode::SERVICE_UNAVAILABLE, "draining")
        }
        "/readyz" if readiness == Readiness::Ready => line(StatusCode::OK, "ok"),
        "/readyz" => unavailable(&metrics.snapshot().routes),
        "/masterz" => mastery(metrics, request.uri().query()),
        _ => line(
            StatusCode::NOT_FOUND,
            "no such path; try /, /status, /metrics, /healthz, /readyz or /masterz",
        ),
    }
}

fn status(metrics: &Metrics) -> Response {
    match serde_json::to_string_pretty(&metrics.snapshot()) {
        Ok(json) => ok("application/json", json + "\n"),
        Err(error) => line(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
    }
}

/// Whether writes flow now, on every route or on the one that the query names.
fn mastery(metrics: &Metrics, query: Option<&str>) -> Response {
    let mut routes = metrics.snapshot().routes;
    let mut parameters = query.unwrap_or_default().split('&');
    if let Some(name) = parameters.find_map(|parameter| parameter.strip_prefix("route=")) {
        let name = percent_decode_str(name).decode_utf8_lossy();
        routes.retain(|route| route.name() == name);
        if routes.is_empty() {
            return line(StatusCode::NOT_FOUND, &format!("no route is named {name}"));
        }
    }
    routes.retain(|route| route.status.state != State::Serving);
    if routes.is_empty() {
        return line(StatusCode::OK, "ok");
    }
    unavailable(&routes)
}

fn unavailable(routes: &[RouteSnapshot]) -> Response {
    let reasons: Vec<_> = routes
        .iter()
        .map(|route| {
            let reason = route.status.reason.as_deref();
            format!("{}: {}", route.name(), reason.unwrap_or("no master yet"))
        })
        .collect();
    line(StatusCode::SERVICE_UNAVAILABLE, &reasons.join("; "))
}

fn line(status: StatusCode, text: &str) -> Response {
    let mut response = ok("text/plain; charset=utf-8", one_line(text) + "\n");
    *response.status_mut() = status;
    response
}

fn ok(media_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    for (name, value) in [
        (header::CONTENT_TYPE, media_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    ] {
        let value = HeaderValue::from_static(value);
        response.headers_mut().insert(name, value);
    }
    response
}
