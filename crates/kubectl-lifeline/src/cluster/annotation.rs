//! The list of drained masters, on the `kubernetes` Service.

use k8s_openapi::api::core::v1::Service;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use lifeline_policy::DrainList;
use lifeline_problem::Problem;
use serde_json::json;

use super::Cluster;

const NAME: &str = "kubernetes";
/// Each try that fails is another writer's success.
const MOST_TRIES: usize = 20;

pub(crate) type Annotation = Result<DrainList, Problem>;

impl Cluster {
    fn services(&self) -> Api<Service> {
        Api::namespaced(self.client.clone(), "default")
    }

    async fn service(&self) -> Result<Service, Problem> {
        self.call("read the kubernetes Service", self.services().get(NAME))
            .await
    }

    pub(crate) async fn annotation(&self) -> Result<Annotation, Problem> {
        Ok(parse(&self.service().await?))
    }

    /// Writes what `change` makes of the list. If another writer comes between, it is asked again.
    /// Says whether that was a change.
    pub(crate) async fn change_drains(
        &self,
        change: impl Fn(Annotation) -> Result<DrainList, Problem>,
    ) -> Result<bool, Problem> {
        for _ in 0..MOST_TRIES {
            let service = self.service().await?;
            let wanted = change(parse(&service))?;
            if parse(&service).as_ref() == Ok(&wanted) {
                return Ok(false);
            }
            let write = self.write(&wanted, service.resource_version());
            if self.call("annotate the kubernetes Service", write).await? {
                return Ok(true);
            }
        }
        Err(Problem::new(
            "the kubernetes Service keeps changing",
            "find what writes to it, in `kubectl get service kubernetes --show-managed-fields -o yaml`",
        ))
    }

    /// False if the Service is no longer at that version.
    async fn write(&self, list: &DrainList, version: Option<String>) -> kube::Result<bool> {
        let value = (!list.0.is_empty()).then(|| list.to_string());
        let annotations = json!({DrainList::ANNOTATION: value});
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
        let params = PatchParams {
            field_manager: Some(env!("CARGO_PKG_NAME").into()),
            ..PatchParams::default()
        };
        match self
            .services()
            .patch(NAME, &params, &Patch::Merge(patch))
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            result => result.map(|_| true),
        }
    }
}

fn parse(service: &Service) -> Annotation {
    let text = service.annotations().get(DrainList::ANNOTATION);
    text.map_or("", String::as_str).parse().map_err(|error| {
        Problem::new(
            error,
            "mend it with `kubectl edit`, or run `kubectl lifeline undrain --all`",
        )
        .about(format!(
            "the annotation {} cannot be read",
            DrainList::ANNOTATION
        ))
    })
}
