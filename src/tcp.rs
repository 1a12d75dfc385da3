//! Writes to a socket by the cheapest system call.

use std::{
    cell::RefCell,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{io::AsyncWrite, net::TcpStream};

/// Up to here, joining the pieces for `send` costs less than `writev`'s way through the file layer.
const MOST_JOINED: usize = 8 << 10;

thread_local! {
    static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn poll_write(
    stream: &mut TcpStream,
    cx: &mut Context<'_>,
    pieces: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    let stream = Pin::new(stream);
    match pieces {
        [only] => stream.poll_write(cx, only),
        _ if pieces.iter().map(|piece| piece.len()).sum::<usize>() > MOST_JOINED => {
            stream.poll_write_vectored(cx, pieces)
        }
        _ => JOINED.with_borrow_mut(|joined| {
            joined.clear();
            pieces.iter().for_each(|piece| joined.extend_from_slice(piece));
            stream.poll_write(cx, joined)
        }),
    }
}
