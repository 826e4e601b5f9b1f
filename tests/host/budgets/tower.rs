//! The feature `tower`, with an axum router that is called directly.

use super::{Task, holding};
use crate::harness::{Case, case};
use crate::{KIB, MIB};
use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::post;
use http_body::Frame;
use millpond::budget::{Budget, BudgetLayer, OverBudget, Reason};
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use tower_service::Service;

pub fn cases() -> Vec<Case> {
    vec![
        case(the_queue_is_bounded),
        case(the_wait_is_bounded),
        case(a_handler_or_a_body_that_overruns_fails_alone),
        case(a_body_that_is_always_ready_is_stopped),
    ]
}

/// There is room for 8 MiB, and a request's query is its size in mebibytes.
fn app(most_queued: usize, patience: Duration) -> Router {
    let size = |request: &Request| request.uri().query().unwrap().parse::<usize>().unwrap() * MIB;
    let respond = |error: OverBudget| match error.reason() {
        Reason::NoRoom => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Reason::NeverFits => StatusCode::PAYLOAD_TOO_LARGE.into_response(),
        _ if error.name() == "call" => StatusCode::INSUFFICIENT_STORAGE.into_response(),
        _ => panic!("{error}"),
    };
    let layer = BudgetLayer::new(size, respond).under(Budget::root().child("server", 8 * MIB));
    let keep_body = async |_body: Bytes| tokio::task::yield_now().await;
    Router::new()
        .route("/hold", post(async || holding(2 * MIB).await))
        .route("/body", post(keep_body))
        .route("/done", post(async || ()))
        .layer(layer.named("call").queue(most_queued, patience))
        .layer(DefaultBodyLimit::disable())
}

fn call(app: &Router, uri: &str, body: usize) -> impl Future<Output = u16> + use<> {
    let request = Request::post(uri).body(Body::from(vec![0; body])).unwrap();
    let response = app.clone().call(request);
    async { response.await.unwrap().status().as_u16() }
}

fn the_queue_is_bounded() {
    let app = app(2, Duration::MAX);
    let running = Task::pending(call(&app, "/hold?8", 0));
    let [leaving, mut first] = ["/hold?4", "/done?4"].map(|uri| Task::pending(call(&app, uri, 0)));
    assert_eq!(Task::new(call(&app, "/done?1", 0)).ready(), 503);
    assert_eq!(Task::new(call(&app, "/done?9", 0)).ready(), 413);
    drop(leaving);
    let mut second = Task::pending(call(&app, "/done?4", 0));
    drop(running);
    assert_eq!([first.finish(), second.finish()], [200, 200]);
}

fn the_wait_is_bounded() {
    let app = app(1, Duration::from_millis(30));
    let _running = Task::pending(call(&app, "/hold?8", 0));
    for _ in 0..2 {
        let (start, mut waiting) = (std::time::Instant::now(), Task::new(call(&app, "/done?1", 0)));
        let status = match waiting.poll() {
            Poll::Ready(status) => status,
            Poll::Pending => waiting.finish(),
        };
        assert!(status == 503 && start.elapsed() >= Duration::from_millis(25));
    }
}

fn a_handler_or_a_body_that_overruns_fails_alone() {
    let app = app(0, Duration::ZERO);
    let mut neighbour = Task::pending(call(&app, "/hold?3", 0));
    assert_eq!(Task::new(call(&app, "/hold?1", 0)).ready(), 507);
    assert_eq!(Task::new(call(&app, "/body?1", 2 * MIB)).ready(), 507);
    assert_eq!(Task::pending(call(&app, "/body?3", 2 * MIB)).ready(), 200);
    assert!(neighbour.poll().is_pending());
}

fn a_body_that_is_always_ready_is_stopped() {
    struct Endless(usize);
    impl HttpBody for Endless {
        type Data = Bytes;
        type Error = Infallible;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
            self.0 += 64 * KIB;
            assert!(self.0 <= 2 * MIB, "the handler reads on, far past its limit");
            Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(&[0; 64 * KIB])))))
        }
    }
    let request = Request::post("/body?1").body(Body::new(Endless(0))).unwrap();
    let response = Task::new(app(0, Duration::ZERO).call(request)).ready().unwrap();
    assert_eq!(response.status(), 507);
}
