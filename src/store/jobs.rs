//! Queued calls and dead letters.

use super::{
    Backlog, Claimed, Cursor, Error, FencingToken, Filter, JobHead, JobId, JobProgress, JobState,
    Kept, Key, Store, StoredRequest, Time,
    backend::{JobChange, JobRow, Room},
    record::Record,
    with_timeout,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub head: JobHead,
    /// The version that was read. An update fails if the job has changed since.
    pub ticket: FencingToken,
    pub progress: JobProgress,
    pub request: Option<StoredRequest>,
}

impl Store {
    /// Adds a queued call or a dead letter. With a key, does so only if the key is free.
    pub async fn insert(&self, job: Job, key: Option<&Key>, now: Time) -> Result<Claimed, Error> {
        let Job { head, ticket, progress, request } = job;
        let (id, dead) = (head.id, head.state == JobState::Dead);
        let progress = progress.seal(&self.secret, &id.0)?;
        let request = request.map(|request| request.seal(&self.secret, &id.0)).transpose()?;
        let row = JobRow { head, ticket, progress, request };
        if dead {
            // Being refused spare room says nothing of the store's health.
            return with_timeout(self.backend.insert(row, None, Room::Spare, now))
                .await
                .map(|_| Claimed::Ours);
        }
        let receipt = |key: &Key| {
            let kept = Kept::Queued(id).seal(&self.secret, &key.id.to_bytes());
            kept.map(|kept| (key.claim(ticket, now), kept))
        };
        let claim = key.map(receipt).transpose()?;
        self.judge(key, with_timeout(self.backend.insert(row, claim, Room::NewWork, now)).await)
    }

    /// The due jobs, and when the next is due. A job that cannot be decrypted comes as its head.
    pub async fn take(
        &self,
        upstream: &str,
        limit: usize,
        ticket: FencingToken,
        now: Time,
    ) -> Result<(Vec<Result<Job, Box<JobHead>>>, Option<Time>), Error> {
        let taken = with_timeout(self.backend.take(upstream, limit, ticket, now)).await?;
        let open = |row: JobRow| {
            let head = row.head.clone();
            let is_suspect = taken.suspects.contains(&head.id);
            let mut job = self.open_job(row).map_err(|_| Box::new(head))?;
            // The lost writes may have had it sent anywhere, and under any key.
            if is_suspect {
                (job.progress.sending, job.progress.sends) = (true, Default::default());
            }
            Ok(job)
        };
        Ok((taken.jobs.into_iter().map(open).collect(), taken.next_due))
    }

    /// Writes the job's head and progress, and its request if it carries one, as version `to`.
    /// False if someone else has changed the job.
    pub async fn update(&self, job: &Job, to: FencingToken) -> Result<bool, Error> {
        let id = &job.head.id.0;
        let request = job.request.clone().map(|it| it.seal(&self.secret, id)).transpose()?;
        let write = async |progress: JobProgress, room| {
            let progress = progress.seal(&self.secret, id)?;
            let change = JobChange {
                head: job.head.clone(),
                ticket: to,
                progress,
                request: request.clone(),
            };
            with_timeout(self.backend.update(job.ticket, change, room)).await
        };
        match write(job.progress.clone(), Room::Answer).await {
            Err(Error::Full) => {
                let mut bare = job.progress.clone();
                bare.answer.iter_mut().for_each(super::StoredResponse::drop_body);
                write(bare, Room::Outcome).await
            }
            written => written,
        }
    }

    /// Makes a dead letter of a job that [`Store::take`] could not read.
    pub async fn dead_letter(
        &self,
        head: JobHead,
        from: FencingToken,
        to: FencingToken,
    ) -> Result<bool, Error> {
        let row = with_timeout(self.backend.job(head.id, false)).await?;
        let progress = row.map(|row| row.progress).unwrap_or_default();
        let change = JobChange { head, ticket: to, progress, request: None };
        with_timeout(self.backend.update(from, change, Room::Outcome)).await
    }

    pub async fn head(&self, id: JobId) -> Result<Option<JobHead>, Error> {
        Ok(with_timeout(self.backend.job(id, false)).await?.map(|row| row.head))
    }

    pub async fn job(&self, id: JobId, with_request: bool) -> Result<Option<Job>, Error> {
        let row = with_timeout(self.backend.job(id, with_request)).await?;
        row.map(|row| self.open_job(row)).transpose()
    }

    /// Newest first, from just past `after`.
    pub async fn dead_letters(
        &self,
        filter: Filter,
        after: Option<Cursor>,
        limit: usize,
    ) -> Result<Vec<JobHead>, Error> {
        with_timeout(self.backend.dead_letters(filter, after, limit)).await
    }

    pub async fn count_dead_letters(&self, filter: Filter) -> Result<u64, Error> {
        with_timeout(self.backend.count_dead_letters(filter)).await
    }

    pub async fn delete_dead_letters(&self, ids: Vec<JobId>) -> Result<u64, Error> {
        with_timeout(self.backend.delete_dead_letters(ids)).await
    }

    pub async fn backlog(&self) -> Result<Vec<Backlog>, Error> {
        with_timeout(self.backend.backlog()).await
    }

    fn open_job(&self, row: JobRow) -> Result<Job, Error> {
        let JobRow { head, ticket, progress, request } = row;
        let progress = JobProgress::open(&self.secret, &head.id.0, progress)?;
        let request =
            request.map(|it| StoredRequest::open(&self.secret, &head.id.0, it)).transpose()?;
        Ok(Job { head, ticket, progress, request })
    }
}
