//! The HTTP routes.

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use prometheus_client::encoding::prometheus_text;
use serde::Deserialize;

use super::identity::Refusal;
use super::status::{ForgetRequest, Forgotten, IdentityRequest};
use super::{Admin, guard, metrics};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const PAGE_FILES: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", SCRIPT, include_str!("page/page.js")),
    ("/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/format.js", SCRIPT, include_str!("page/format.js")),
];
const OWN_FILES_ONLY: &str = "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";

type Shared = State<Arc<Admin>>;

pub fn router(admin: Arc<Admin>) -> Router {
    let page = PAGE_FILES.into_iter().fold(Router::new(), |router, (path, kind, body)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, kind)], body)))
    });
    page.route("/metrics", get(scrape))
        .route("/api/status", get(async |State(admin): Shared| Json(admin.status().await)))
        .route("/api/history", get(history))
        .route("/api/forget", post(forget))
        .route("/api/forget-identity", post(forget_identity))
        // It changes nothing, but what it reveals needs the token, and an identity does not belong in a URL.
        .route(
            "/api/explain",
            post(async |State(admin): Shared, Json(request)| admin.explain(request).await.map(Json)),
        )
        .layer(middleware::from_fn_with_state(admin.clone(), admit))
        // Probes come under any name, and learn nothing.
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .with_state(admin)
}

async fn admit(State(admin): Shared, request: Request, next: Next) -> Response {
    let settings = admin.settings.load_full();
    let mut verdict = Ok(());
    if admin.is_loopback {
        verdict = guard::check_host(request.headers(), &settings.address.host);
    }
    if !request.method().is_safe() {
        verdict =
            verdict.and(guard::check_change(request.headers(), admin.is_loopback, settings.token.as_ref()));
    }
    let mut response = match verdict {
        Ok(()) => next.run(request).await,
        Err(denial) => denial.into_response(),
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, OWN_FILES_ONLY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn ready(State(admin): Shared) -> (StatusCode, &'static str) {
    if admin.is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

async fn scrape(State(admin): Shared) -> impl IntoResponse {
    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], metrics::text(&admin.status().await, &admin.report))
}

#[derive(Deserialize)]
struct HistoryQuery {
    topic: Option<String>,
}

async fn history(State(admin): Shared, Query(query): Query<HistoryQuery>) -> impl IntoResponse {
    Json(admin.history.lock().chart(query.topic.as_deref()))
}

async fn forget(
    State(admin): Shared,
    Json(request): Json<ForgetRequest>,
) -> Result<Json<Forgotten>, Refusal> {
    whole(async move { admin.forget(request.topic).await }).await
}

async fn forget_identity(
    State(admin): Shared,
    Json(request): Json<IdentityRequest>,
) -> Result<Json<Forgotten>, Refusal> {
    whole(async move { admin.forget_identity(request).await }).await
}

/// On a task of its own, so that a caller who hangs up cannot leave it half done.
async fn whole(
    change: impl Future<Output = Result<Forgotten, Refusal>> + Send + 'static,
) -> Result<Json<Forgotten>, Refusal> {
    let done = tokio::spawn(change).await;
    done.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?.map(Json)
}
