//! A task that ends with its owner.

/// Dropping it cancels the task.
pub type Task = tokio_util::task::AbortOnDropHandle<()>;

/// Runs `work` on this thread.
pub fn spawn(work: impl Future<Output = ()> + 'static) -> Task {
    Task::new(tokio::task::spawn_local(work))
}
