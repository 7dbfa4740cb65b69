//! Reads the kubeconfig, and the files that it names, again whenever one of them changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lifeline_client::names::Upstream;
use lifeline_client::{Credentials, Kubeconfig, USUAL_PATHS};
use lifeline_files::{Host, Stamps};

pub(super) struct CredentialsWatch {
    /// The kubeconfig that the options name. Without one, the usual paths are tried.
    given: Option<PathBuf>,
    stamps: Stamps,
    pub(super) current: Arc<Credentials>,
    /// As of the last time that the kubeconfig could be read.
    pub(super) server: Option<Upstream>,
    pub(super) verified_name: Option<Box<str>>,
}

impl CredentialsWatch {
    pub(super) fn new(given: Option<&Path>, host: &Host) -> CredentialsWatch {
        let mut watch = CredentialsWatch {
            given: None,
            stamps: Stamps::default(),
            current: Credentials::none(),
            server: None,
            verified_name: None,
        };
        watch.read(given, host);
        watch
    }

    /// Says whether anything had changed.
    pub(super) fn refresh(&mut self, given: Option<&Path>, host: &Host) -> bool {
        let stale =
            self.given.as_deref() != given || self.stamps.changed() || self.current.have_lapsed();
        if stale {
            self.read(given, host);
        }
        stale
    }

    fn read(&mut self, given: Option<&Path>, host: &Host) {
        self.given = given.map(PathBuf::from);
        self.stamps = Stamps::on(host);
        let candidates = match given {
            Some(path) => vec![path],
            None => USUAL_PATHS.map(Path::new).to_vec(),
        };
        // Those that come before the one in use are watched too, in case they appear.
        for path in candidates {
            self.stamps.add(path);
            if host.readable(path).exists() {
                break;
            }
        }
        self.current = match Kubeconfig::load(given, host) {
            Ok(kubeconfig) => {
                for path in kubeconfig.files() {
                    self.stamps.add(path);
                }
                self.server = Some(kubeconfig.server.clone());
                self.verified_name = Some(kubeconfig.verified_name().into());
                self.current.renewed(&kubeconfig)
            }
            Err(error) => self.current.kept_despite(error),
        };
    }
}
