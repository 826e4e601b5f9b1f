//! The feature `tower`: a budget for each HTTP request.

mod body;

pub use body::BudgetBody;

use super::admit::Application;
use super::{Admit, Budget, OverBudget};
use crate::accounts::budgets::Name;
use core::pin::Pin;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Context, Poll};
use core::time::Duration;
use core::{fmt, mem};
use http::Request;
use std::sync::Arc;
use tower_layer::Layer;
use tower_service::Service;

/// Admits each request against a budget, and runs its handler inside.
///
/// ```
/// use axum::{Router, extract::Request, http::StatusCode, response::IntoResponse, routing::get};
/// use millpond::budget::BudgetLayer;
///
/// let busy = |_| StatusCode::SERVICE_UNAVAILABLE.into_response();
/// let app: Router = Router::new()
///     .route("/", get(async || "hello"))
///     .layer(BudgetLayer::new(|_: &Request| 4 << 20, busy));
/// ```
///
/// The request's body is charged to its budget. The response's stays charged to the parent while it
/// is sent. Clones of a layer, and all the services that they make, share one queue's places.
#[derive(Clone)]
pub struct BudgetLayer<Size, Respond> {
    size: Size,
    respond: Respond,
    parent: Budget,
    name: Name,
    most_queued: usize,
    patience: Duration,
    // ORDERING: Relaxed throughout. No memory is reached through the count.
    queued: Arc<AtomicUsize>,
}

impl<Size, Respond> BudgetLayer<Size, Respond> {
    /// `size` chooses a request's limit, which is set aside before its handler starts. `respond`
    /// answers a request that was turned away or stopped, and can tell which by the
    /// [`reason`](OverBudget::reason).
    pub fn new<Body, Response>(size: Size, respond: Respond) -> Self
    where
        Size: Fn(&Request<Body>) -> usize,
        Respond: Fn(OverBudget) -> Response,
    {
        Self {
            size,
            respond,
            parent: Budget::root(),
            name: Name::new("request"),
            most_queued: 256,
            patience: Duration::from_secs(1),
            queued: Arc::default(),
        }
    }

    /// Admits requests against `parent`. The default is the root.
    pub fn under(self, parent: Budget) -> Self {
        Self { parent, ..self }
    }

    /// Names the requests' budgets. The default is `request`.
    pub fn named(self, name: impl AsRef<str>) -> Self {
        Self { name: Name::new(name.as_ref()), ..self }
    }

    /// Sets how many requests may wait for room, and for how long. Others are turned away with
    /// [`Reason::NoRoom`](super::Reason::NoRoom). The default is 256, for one second.
    pub fn queue(self, most_queued: usize, patience: Duration) -> Self {
        Self { most_queued, patience, ..self }
    }

    fn admit(
        &self,
        limit: usize,
    ) -> impl Future<Output = Result<Budget, OverBudget>> + use<Size, Respond> {
        let application = Application::new(&self.parent, &self.name, limit);
        let place = application.is_queued().then(|| Place::take(&self.queued, self.most_queued));
        let admission = match place.flatten() {
            Some(place) => Err((place, Admit::within(application, self.patience))),
            None => Ok(application.finish()),
        };
        async move {
            match admission {
                Ok(decided) => decided,
                Err((_place, waiting)) => waiting.await,
            }
        }
    }
}

/// One of the queue's places, until it is dropped.
struct Place(Arc<AtomicUsize>);

impl Place {
    fn take(queued: &Arc<AtomicUsize>, most: usize) -> Option<Self> {
        let taken =
            queued.fetch_update(Relaxed, Relaxed, |count| (count < most).then(|| count + 1));
        taken.ok().map(|_| Self(queued.clone()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<S, Size: Clone, Respond: Clone> Layer<S> for BudgetLayer<Size, Respond> {
    type Service = BudgetService<S, Size, Respond>;

    fn layer(&self, inner: S) -> Self::Service {
        BudgetService { inner, layer: Arc::new(self.clone()) }
    }
}

impl<Size, Respond> fmt::Debug for BudgetLayer<Size, Respond> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetLayer")
            .field("parent", &self.parent)
            .field("name", &self.name)
            .field("most_queued", &self.most_queued)
            .field("patience", &self.patience)
            .finish_non_exhaustive()
    }
}

/// The service that a [`BudgetLayer`] makes.
#[derive(Clone)]
pub struct BudgetService<S, Size, Respond> {
    inner: S,
    layer: Arc<BudgetLayer<Size, Respond>>,
}

impl<S, Size, Respond, Body> Service<Request<Body>> for BudgetService<S, Size, Respond>
where
    S: Service<Request<BudgetBody<Body>>, Future: Send> + Clone + Send + 'static,
    Size: Fn(&Request<Body>) -> usize + Send + Sync + 'static,
    Respond: Fn(OverBudget) -> S::Response + Send + Sync + 'static,
    Body: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let admission = self.layer.admit((self.layer.size)(&request));
        // The call comes later, and has to go to the very service that said it was ready.
        let (spare, layer) = (self.inner.clone(), self.layer.clone());
        let mut ready = mem::replace(&mut self.inner, spare);
        let serve = async move {
            let budget = admission.await?;
            let request = request.map(|body| BudgetBody::new(body, budget.clone()));
            budget.run(async move { ready.call(request).await }).await
        };
        Box::pin(async move { serve.await.unwrap_or_else(|error| Ok((layer.respond)(error))) })
    }
}

impl<S: fmt::Debug, Size, Respond> fmt::Debug for BudgetService<S, Size, Respond> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetService")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}
