//! A chat completion, as the fake provider streams it.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use tokio::time::{Instant, sleep_until};

const OPENING: &str =
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
const KEEP_ALIVE: &str = ": keep-alive\n\n";
const CONTENT: &str =
    "data: {\"choices\":[{\"delta\":{\"content\":\"Hello\"}}]}\n\ndata: [DONE]\n\n";
const KEEP_ALIVE_GAP: Duration = Duration::from_millis(500);

/// An empty delta at once, keep-alives while it `thinks`, and then the content and the end.
pub fn chat_stream(thinks: Duration) -> impl Stream<Item = Result<Frame<Bytes>, Infallible>> {
    let now = Instant::now();
    let gaps = (1..).map(|count| KEEP_ALIVE_GAP * count).take_while(move |&gap| gap < thinks);
    let keep_alives = gaps.map(|gap| (gap, KEEP_ALIVE));
    let pieces =
        [(Duration::ZERO, OPENING)].into_iter().chain(keep_alives).chain([(thinks, CONTENT)]);
    stream::iter(pieces).then(move |(after, text)| async move {
        if !after.is_zero() {
            sleep_until(now + after).await;
        }
        Ok(Frame::data(text.into()))
    })
}
