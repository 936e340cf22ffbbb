//! The public ways to make a communicator.

use super::{
    launched::join_job,
    pending::{Pending, recover},
    store::{Store, join_through_store},
};
use crate::{Builder, Communicator, Error, Result, UniqueId, ranks::check_size, recipe::Recipe};

impl Communicator {
    /// Starts a communicator with a GPU, a timeout or other choices.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Joins as `rank` of `size`, for host memory. See [`Builder::join`].
    pub fn new(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::builder().join(id, rank, size)
    }

    /// Joins a launcher's job, for host memory. See [`Builder::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::builder().from_env()
    }

    /// Joins through a key-value store, for host memory. See [`Builder::from_store`].
    pub fn from_store(
        store: &(impl Store + ?Sized),
        key: &str,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        Self::builder().from_store(store, key, rank, size)
    }

    /// Makes all `size` ranks in this process, for host memory. See [`Builder::local`].
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().local(size)
    }

    /// Makes one new communicator for each `color` that the ranks give, ordered by `key` and then
    /// by their rank here. Every rank calls it; one that gives no colour gets none. It works after
    /// all have [revoked](Self::revoke) the communicator.
    ///
    /// ```
    /// # allfold::Communicator::local(4)?.into_iter().map(|world| std::thread::spawn(move || {
    /// let row = world.split(Some(world.rank() as u32 / 2), 0)?.expect("it has a colour");
    /// assert_eq!((row.rank(), row.size()), (world.rank() % 2, 2)); // With four ranks.
    /// # Ok::<(), allfold::Error>(())
    /// # })).collect::<Vec<_>>().into_iter().try_for_each(|rank| rank.join().unwrap())?;
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        Pending::split(self, color, key, None)?.wait(&mut || false)
    }

    /// Makes another communicator of the same ranks, whose calls are ordered apart from this one's.
    /// Every rank calls it.
    pub fn duplicate(&self) -> Result<Self> {
        Pending::split(self, Some(0), 0, None)?.communicator()
    }

    /// Makes a communicator of all ranks but the `excluded`, in the same order. All the others call
    /// it, with the same list. It needs nothing from the excluded ranks, and works after a failure
    /// or an [`abort`](Self::abort). It succeeds on all living ranks or on none.
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        Pending::shrink(self, excluded, None)?.communicator()
    }

    /// Aborts this communicator, agrees with the other living ranks on who is gone, and returns the
    /// survivors' communicator, in the same order, and that list. Every living rank calls it. It
    /// outlasts further deaths, and leaves out ranks that do not call it within the timeout.
    pub fn recover(&self) -> Result<(Self, Vec<usize>)> {
        recover(self, None, &mut || false)
    }

    /// Makes the id by which new ranks join the next [`grow`](Self::grow). One rank calls it, and
    /// passes the id to them. It serves once, and replaces this rank's earlier one.
    pub fn grow_id(&self) -> Result<UniqueId> {
        self.state.bootstrap().check_process()?;
        let id = UniqueId::listen(&self.as_parent.recipe.clone().opened()?.values)?;
        self.as_parent.grows.offer(&id);
        Ok(id)
    }

    /// Makes a communicator of `size` ranks: these, with their numbers, and new ones that
    /// [`join`](Builder::join) with `id` and the numbers that follow.
    ///
    /// Every rank calls it. The one that made `id` gives it, and the others may. It succeeds on all
    /// living ranks or on none. This communicator goes on working unless one of its own ranks is lost.
    ///
    /// ```
    /// # use allfold::Communicator;
    /// let world = Communicator::local(1)?.remove(0);
    /// let id = world.grow_id()?;
    /// let theirs = id.clone();
    /// let newcomer = std::thread::spawn(move || Communicator::new(&theirs, 1, 2)?.barrier());
    /// world.grow(2, Some(&id))?.barrier()?;
    /// # newcomer.join().unwrap()?;
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn grow(&self, size: usize, id: Option<&UniqueId>) -> Result<Self> {
        Pending::grow(self, size, id, None)?.communicator()
    }
}

impl Builder {
    /// Joins as `rank` of `size`, and returns when all have.
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        Pending::join(self, id, rank, size)?.communicator()
    }

    /// Joins the [`Job`](crate::Job) that a launcher started this process in.
    pub fn from_env(&self) -> Result<Communicator> {
        join_job(self, &mut || false)
    }

    /// Joins through `store`, in which rank 0 puts a new id under `key`. A key serves one
    /// communicator after another, whatever became of the earlier ones, but not two at once.
    pub fn from_store(
        &self,
        store: &(impl Store + ?Sized),
        key: &str,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        join_through_store(self, store, key, rank, size, &mut || false)
            .map_err(|error| Error::System(format!("the store failed on key {key:?}: {error}")))?
    }

    /// Makes all `size` ranks in this process, for its threads or for a [`Group`](crate::Group).
    pub fn local(&self, size: usize) -> Result<Vec<Communicator>> {
        check_size(0, size)?;
        join_all(std::iter::repeat_n(self.clone(), size))
    }

    /// Makes one rank in this process for each of these GPUs.
    pub fn local_gpus(&self, ordinals: &[usize]) -> Result<Vec<Communicator>> {
        check_size(0, ordinals.len())?;
        join_all(ordinals.iter().map(|&ordinal| self.clone().gpu(ordinal)))
    }
}

fn join_all(builders: impl ExactSizeIterator<Item = Builder>) -> Result<Vec<Communicator>> {
    let listener = Recipe::new(&Builder::default().one_machine())?;
    let (id, size) = (UniqueId::listen(&listener.values)?, builders.len());
    let start =
        |(rank, with)| Pending::join(&Builder { one_process: true, ..with }, &id, rank, size);
    let ranks = builders.enumerate().map(start).collect::<Result<Vec<_>>>()?;
    // A rank that fails before it reaches the others must not leave them waiting for it.
    for rank in &ranks {
        rank.wait_until_ready(&mut || ranks.iter().any(Pending::has_failed));
    }
    if let Some(failed) = ranks.iter().find(|rank| rank.has_failed()) {
        failed.communicator()?;
    }
    ranks.iter().map(Pending::communicator).collect()
}
