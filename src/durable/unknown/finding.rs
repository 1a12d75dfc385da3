//! Takes an unknown outcome off the list, and makes what was learned take effect.

use crate::{
    durable::{
        Durable, capture,
        idempotency::DISTINCTIVE_KEY,
        queue::schedule::{self, QueueTerms},
        story,
    },
    proxy::repeats,
    store::{Error, FencingToken, Job, JobHead, JobId, StoredResponse},
    telemetry::recent::Stage,
    util::KeyMatch,
};

#[derive(Clone, Debug)]
pub enum Finding {
    /// The provider's own record, which stands in for the lost reply.
    Found(StoredResponse),
    /// See [`super::repeats`].
    Repeated,
    Happened,
    DidNotHappen,
    /// Nobody is going to check. Repeats are refused as before.
    Dismissed,
}

impl Finding {
    fn stage(&self) -> Stage {
        match self {
            Self::Found(_) => Stage::Found,
            Self::Repeated => Stage::Repeated,
            Self::Happened => Stage::Happened,
            Self::DidNotHappen => Stage::DidNotHappen,
            Self::Dismissed => Stage::Dismissed,
        }
    }
}

/// The end of a key will do for a verdict only if it is too long to be another call's by chance.
pub(super) fn surely_names(text: &str, key: &str) -> bool {
    match KeyMatch::of(text, key) {
        KeyMatch::Whole => true,
        KeyMatch::End => text.len() >= DISTINCTIVE_KEY,
        KeyMatch::None => false,
    }
}

impl Durable {
    /// False if no such entry is listed. After an error it still is, and this may be repeated.
    pub async fn resolve(&self, id: JobId, finding: Finding) -> Result<bool, Error> {
        let _alone = match self.unknown.in_memory(id) {
            Some(_) => Some(self.unknown.moving.write().await),
            None => None,
        };
        let Some(mut job) = self.listed(id, false).await? else { return Ok(false) };
        job.request = None;
        self.free_or_keep_repeats(&job, &finding).await?;

        let is_deleted = job.head.is_dead_letter() && matches!(finding, Finding::Dismissed);
        let terms = self.terms_of(&job.head);
        schedule::resolved(&mut job, finding.stage(), &terms, self.now());
        if let Finding::Found(answer) = &finding {
            job.progress.answer = Some(answer.clone());
        }
        let is_resolved = match self.store.opened() {
            _ if self.unknown.in_memory(id).is_some() => true,
            Some(store) if is_deleted => store.delete_dead_letters(vec![id]).await? > 0,
            Some(store) => store.update(&job, FencingToken::random()).await?,
            None => false,
        };
        if is_resolved {
            self.unknown.memory.lock().remove(id);
            self.queue.note_change(None);
            story::note(&job);
            tracing::info!(
                message = "unknown outcome resolved",
                upstream = job.head.upstream,
                correlation_id = job.progress.correlation_id,
                %id,
                finding = <&str>::from(finding.stage()),
            );
        }
        Ok(is_resolved)
    }

    /// Frees a key whose write a person has found not to have happened, and says how many it freed.
    /// An app may have encoded the key, or put something in front.
    pub async fn forget_key(&self, upstream: &str, text: &str) -> Result<u64, Error> {
        let store = self.store.get().await?;
        let listed = self.search(text, JobHead::is_unknown).await?.jobs.into_iter();
        let listed =
            listed.filter(|job| job.head.upstream == upstream && job.progress.key.is_some());
        let listed =
            Vec::from_iter(listed.filter_map(|job| Some((job.head.id, job.progress.key_text?))));
        let mut key = text;
        let mut freed = store.forget(upstream, key).await?;
        if let [(_, only)] = &listed[..]
            && freed == 0
            && surely_names(text, only)
        {
            key = only;
            freed = store.forget(upstream, key).await?;
        }
        for (id, _) in listed.iter().filter(|(_, listed)| freed > 0 && listed == key) {
            self.resolve(*id, Finding::DidNotHappen).await?;
        }
        Ok(freed)
    }

    async fn free_or_keep_repeats(&self, job: &Job, finding: &Finding) -> Result<(), Error> {
        // Past its time, the key may be another call's.
        let key = job.progress.key.filter(|key| self.now() < job.head.at.plus(key.ttl));
        if let Some((key, store)) = key.zip(self.store.opened()) {
            match finding {
                Finding::Found(answer) => store.confirm(&key, answer.clone(), self.now()).await?,
                Finding::Happened => {
                    store.confirm(&key, capture::confirmation(), self.now()).await?
                }
                Finding::DidNotHappen => store.forget_key(&key).await?,
                Finding::Repeated | Finding::Dismissed => {}
            }
        }
        if let (Finding::DidNotHappen, Some(hold)) = (finding, job.progress.hold)
            && let Some(upstream) = self.proxy.snapshot().upstream(&job.head.upstream)
        {
            repeats::lift_hold(&upstream.state, hold);
        }
        Ok(())
    }

    fn terms_of(&self, head: &JobHead) -> QueueTerms {
        let snapshot = self.proxy.snapshot();
        let routes = snapshot.policy.upstream(&head.upstream).into_iter().flat_map(|it| &it.routes);
        QueueTerms::of(routes.map(|route| &**route).find(|route| *route.name == head.route))
    }
}
