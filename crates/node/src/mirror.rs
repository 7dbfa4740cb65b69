//! Keeps the folder of [`Host::mirror`] up to date. It never touches the network.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use lifeline_client::names::HOST_FILES;
use lifeline_client::{Kubeconfig, USUAL_PATHS};
use lifeline_files::{Host, Stamps, file, place_in};

use lifeline_problem::Problem;

use crate::apiserver::{self, LocalApiserver};
use crate::fact;
use crate::install::Record;

/// The proxy looks at the copies as often, so it sees a change within twice this.
pub const BETWEEN_CHECKS: Duration = Duration::from_millis(500);
/// A container can take this long to start after the one before it.
const LONGEST_START: Duration = Duration::from_secs(5);
/// A file whose time the mirror sets whenever it has found its copies to be right.
const HEARTBEAT: &str = "heartbeat";
/// Longer than a restart of the mirror takes.
const LONGEST_SILENCE: Duration = Duration::from_secs(6);
/// That of a hosts file.
const LARGEST: u64 = 16 << 20;
const READABLE_BY_ALL: u32 = 0o004;
const ENTERABLE_BY_ALL: u32 = 0o001;

/// What the config says to copy.
pub struct Sources {
    pub kubeconfig: Option<PathBuf>,
    /// It has no mirror of its own.
    pub host: Host,
}

pub struct Mirror {
    folder: PathBuf,
    config: PathBuf,
    /// `None` until all has been copied.
    stamps: Option<Stamps>,
    copies: BTreeSet<PathBuf>,
}

/// One reading of the originals.
#[derive(Default)]
struct Originals {
    stamps: Stamps,
    contents: BTreeMap<PathBuf, Vec<u8>>,
}

impl Originals {
    /// `real` is where the file is, and `known_as` is where the proxy looks for it.
    fn add(&mut self, real: &Path, known_as: &Path) {
        self.stamps.add(real);
        if let Ok(bytes) = file::read(real, LARGEST) {
            self.contents.insert(known_as.into(), bytes);
        }
    }

    fn add_kubeconfig(&mut self, given: Option<&Path>, host: &Host) {
        for candidate in USUAL_PATHS.map(Path::new).into_iter().chain(given) {
            self.stamps.add(candidate);
        }
        let Ok(path) = Kubeconfig::locate(given, host) else {
            return;
        };
        self.add(&path, &path);
        for named in Kubeconfig::load(Some(&path), host)
            .iter()
            .flat_map(Kubeconfig::files)
        {
            self.add(named, named);
        }
    }
}

impl Mirror {
    pub fn new(folder: PathBuf, config: PathBuf) -> Mirror {
        Mirror {
            folder,
            config,
            stamps: None,
            copies: BTreeSet::new(),
        }
    }

    /// Does nothing unless an original has changed. After an error, the next call tries again.
    pub fn refresh(&mut self, sources: impl FnOnce() -> Sources) -> io::Result<()> {
        if self.stamps.as_ref().is_some_and(|stamps| !stamps.changed()) {
            return Ok(());
        }
        self.stamps = None;
        let mut originals = Originals::default();
        originals.stamps.add(&self.config);
        let sources = sources();
        // The original is the better where the proxy can read it, since a reload finds it fresh.
        if !is_public(&self.config) {
            originals.add(&self.config, &self.config);
        }
        let (host, root) = (&sources.host, &sources.host.root);
        originals.add_kubeconfig(sources.kubeconfig.as_deref(), host);
        // In a container. On the host, the proxy reads these itself.
        if root != Path::new("/") {
            for path in HOST_FILES {
                originals.add(&host.under_root(path), &place_in(root, path.as_ref()));
            }
        }
        let behind_facts = apiserver::manifest_folders(host)
            .into_iter()
            .chain(apiserver::manifests(host))
            .chain([Record::path()]);
        behind_facts.for_each(|path| originals.stamps.add(&path));

        self.replace_copies(originals.contents)?;
        let installed = serde_json::to_vec(&Record::installed_listener(host))?;
        self.write(fact::INSTALLED.as_ref(), &installed)?;
        // Last, since it shows the proxy that all is there.
        let apiserver = serde_json::to_vec(&LocalApiserver::find(host))?;
        self.write(fact::APISERVER.as_ref(), &apiserver)?;
        self.stamps = Some(originals.stamps);
        Ok(())
    }

    /// Shows the proxy that the copies are up to date.
    pub fn beat(&self) -> io::Result<()> {
        fs::File::create(self.folder.join(HEARTBEAT))?.set_modified(SystemTime::now())
    }

    fn replace_copies(&mut self, contents: BTreeMap<PathBuf, Vec<u8>>) -> io::Result<()> {
        for gone in self
            .copies
            .extract_if(.., |path| !contents.contains_key(path))
        {
            _ = fs::remove_file(place_in(&self.folder, &gone));
        }
        for (path, bytes) in contents {
            self.write(&path, &bytes)?;
            self.copies.insert(path);
        }
        Ok(())
    }

    /// A copy that is right already is left alone, or the proxy would reconnect its probes.
    fn write(&self, original: &Path, bytes: &[u8]) -> io::Result<()> {
        let copy = place_in(&self.folder, original);
        if fs::read(&copy).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        fs::create_dir_all(copy.with_file_name(""))?;
        // In a pod with the fence, the proxy has only root's group.
        file::write_atomically(&copy, bytes, 0o640)
    }
}

fn is_public(path: &Path) -> bool {
    let allows = |path: &Path, bit| fs::metadata(path).is_ok_and(|file| file.mode() & bit != 0);
    let Ok(real) = path.canonicalize() else {
        return true;
    };
    // The unit hides this folder, where a link may lead.
    allows(&real, READABLE_BY_ALL)
        && !real.starts_with("/etc/kubernetes")
        && (real.ancestors().skip(1)).all(|folder| allows(folder, ENTERABLE_BY_ALL))
}

/// The mirror's last heartbeat, and when this process first saw it. Clocks may be set back.
#[derive(Clone, Copy, Default)]
pub struct Pulse(Option<(Option<SystemTime>, Instant)>);

impl Pulse {
    /// Fails if this process reads copies that nothing keeps up to date.
    pub fn check(&mut self, host: &Host) -> Result<(), Problem> {
        let Some(folder) = &host.mirror else {
            return Ok(());
        };
        let beat = fs::metadata(folder.join(HEARTBEAT)).and_then(|file| file.modified());
        let beat = beat.ok();
        self.0.take_if(|(last, _)| *last != beat);
        let (_, since) = self.0.get_or_insert((beat, Instant::now()));
        if since.elapsed() < LONGEST_SILENCE {
            return Ok(());
        }
        let is_in_pod = host.root != Path::new("/");
        Err(Problem::new(
            "the mirror has stopped, so the proxy would miss a new certificate of the kubelet's",
            if is_in_pod {
                "see the log of this pod's `mirror` container"
            } else {
                "run `systemctl restart kube-lifeline-mirror`"
            },
        ))
    }
}

/// Gives the mirror a moment to fill, if this process reads one. The proxy can start without.
pub fn wait_until_filled(host: &Host) {
    let Some(folder) = &host.mirror else {
        return;
    };
    let start = Instant::now();
    while !folder.join(fact::APISERVER).exists() && start.elapsed() < LONGEST_START {
        std::thread::sleep(Duration::from_millis(5));
    }
}
