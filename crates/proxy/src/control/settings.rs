//! Puts the options, and what the files say, in force.

use std::sync::Arc;
use std::time::Duration;

use lifeline_client::Identity;
use lifeline_policy::{Answer, Event, Settings, Switch};

use super::fence::Fence;
use super::{Control, journal};

impl Control {
    pub(super) fn apply_options(&mut self) {
        self.path.resources.set_limit(self.options.max_connections);
        if self.flows.set_mode(self.cut_mode()) {
            self.watch_spared(|_| true);
        }
        let mode = self.cut_mode();
        let wanted = &self.options.policy;
        if wanted.fence != Switch::Off {
            let without_helper = || Fence::without_helper(self.outbox.clone());
            let fence = self.fence.get_or_insert_with(without_helper);
            fence.configure(mode, wanted.fence == Switch::Auto);
        } else {
            self.fence = None;
        }
        // No cluster shows its list to anonymous callers, and each try would be in its audit log.
        let may_get_list = self.options.needs_endpoints
            || self.files.credentials.status.identity != Identity::Anonymous;
        let settings = Settings {
            upstreams: self.upstream_names(),
            discover_endpoints: wanted.discover_endpoints && may_get_list,
            service: self.files.service,
            fence: match &self.fence {
                Some(fence) if fence.watches_masters() => wanted.fence,
                _ => Switch::Off,
            },
            ..wanted.clone()
        };
        let listeners = &self.options.resolver.listeners;
        self.snapshot
            .send_modify(|snapshot| snapshot.listeners.clone_from(listeners));
        self.discovery.track(settings.sources());
        self.tell_fence_of_list();
        self.pool.configure(settings, self.clock.now());
    }

    pub(super) fn tell_fence_of_list(&mut self) {
        if let Some(fence) = &mut self.fence {
            fence.follow_list(self.discovery.can_read_endpoints());
        }
    }

    pub(super) fn upstream_names(&self) -> Vec<String> {
        self.files.upstreams.keys().cloned().collect()
    }

    pub(super) fn follow_files(&mut self) {
        let before = std::mem::replace(&mut self.files, self.watcher.current());
        if self.files.resolver != before.resolver {
            self.tell_policy(Event::ResolverChanged);
        }
        if !Arc::ptr_eq(&self.files.credentials, &before.credentials) {
            if self.files.credentials.status != before.credentials.status {
                journal::log_credentials(&self.files.credentials.status);
            }
            self.discovery.credentials_changed();
            self.drains.restart(&self.files.credentials.status);
            self.tell_policy(Event::CredentialsChanged(self.files.probe_credentials()));
        }
        if before.upstreams.is_empty() {
            self.restore_saved();
        }
        self.apply_options();
    }

    pub(super) fn restore_saved(&mut self) {
        let saved = Answer::whole(self.files.saved.clone(), Duration::ZERO);
        if let Some(saved) = self.files.resolver.screen(Ok(saved)).answer {
            self.pool.restore(&saved.addresses, self.clock.now());
        }
    }
}
