//! Real sockets on one thread, where nothing else runs until a test waits.

use std::{io::Read, net::TcpListener, thread};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::yield_now,
};

use super::{
    turn::{BUSY, MAX_HELD},
    *,
};

/// A stream, and its peer's blocking socket.
async fn connect() -> (Stream, std::net::TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let peer = listener.accept().unwrap().0;
    peer.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    (Stream::new(socket), peer)
}

fn on_a_worker(test: impl Future<Output = ()> + Send + 'static) {
    let runtime = runtime().unwrap();
    runtime.block_on(runtime.spawn(test)).unwrap();
}

/// Until the test next waits, small writes are held.
async fn get_busy() {
    let (mut other, _peer) = connect().await;
    for _ in 0..BUSY {
        other.write_all(b".").await.unwrap();
    }
}

fn is_held(stream: &Stream) -> bool {
    stream.0.lock().held_for.is_some()
}

/// Closes the stream, and gives all that its peer gets.
async fn received(stream: Stream, mut peer: std::net::TcpStream) -> Vec<u8> {
    drop(stream);
    let reading = tokio::task::spawn_blocking(move || {
        let mut all = Vec::new();
        peer.read_to_end(&mut all).map(|_| all)
    });
    reading.await.unwrap().unwrap()
}

/// Writes until the kernel takes no more, and gives the number of bytes.
fn fill(stream: &Stream) -> usize {
    let shared = stream.0.lock();
    SockRef::from(&shared.socket).set_send_buffer_size(4096).unwrap();
    std::iter::from_fn(|| shared.socket.try_write(&[0; 4096]).ok()).sum()
}

#[test]
fn a_worker_that_has_gone_quiet_sends_at_once() {
    on_a_worker(async {
        get_busy().await;
        for _ in 0..2 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let (mut stream, mut peer) = connect().await;
        stream.write_all(b"now").await.unwrap();
        // This blocks the only thread, so the turn has not ended.
        peer.read_exact(&mut [0; 3]).unwrap();
    });
}

#[test]
fn what_is_held_goes_out_even_if_the_stream_is_dropped() {
    on_a_worker(async {
        let (mut stream, peer) = connect().await;
        get_busy().await;
        stream.write_all(b"last ").await.unwrap();
        stream.write_all(b"words").await.unwrap();
        assert!(is_held(&stream));
        assert_eq!(received(stream, peer).await, b"last words");
    });
}

#[test]
fn a_busy_worker_still_sends_at_once_for_unheld_work() {
    on_a_worker(async {
        let (mut stream, mut peer) = connect().await;
        get_busy().await;
        unheld(stream.write_all(b"now")).await.unwrap();
        peer.read_exact(&mut [0; 3]).unwrap();
        stream.write_all(b"later").await.unwrap();
        assert!(is_held(&stream));
    });
}

#[test]
fn a_large_write_and_a_shutdown_wait_for_what_is_held() {
    on_a_worker(async {
        let (mut stream, peer) = connect().await;
        get_busy().await;
        let pieces = [&b"head"[..], &[b'x'; MAX_JOINED + 1], b"tail"];
        for piece in pieces {
            stream.write_all(piece).await.unwrap();
        }
        assert!(is_held(&stream));
        stream.shutdown().await.unwrap();
        assert_eq!(received(stream, peer).await, pieces.concat());
    });
}

#[test]
fn only_so_many_writes_wait_for_each_other() {
    on_a_worker(async {
        let mut pairs = Vec::new();
        for _ in 0..=MAX_HELD {
            pairs.push(connect().await);
        }
        get_busy().await;
        for (stream, _) in &mut pairs {
            stream.write_all(b".").await.unwrap();
        }
        assert_eq!(pairs.iter().position(|(stream, _)| is_held(stream)), Some(MAX_HELD));
    });
}

#[test]
fn a_held_write_that_meets_a_full_socket_is_finished_while_its_writer_reads() {
    on_a_worker(async {
        let (mut stream, mut peer) = connect().await;
        get_busy().await;
        let filled = fill(&stream);
        stream.write_all(b"ping").await.unwrap();
        stream.flush().await.unwrap();
        assert!(is_held(&stream));

        let answering = thread::spawn(move || {
            let mut all = vec![0; filled + 4];
            peer.read_exact(&mut all).unwrap();
            io::Write::write_all(&mut peer, &all[filled..]).unwrap();
        });
        let mut echo = Vec::new();
        stream.read_to_end(&mut echo).await.unwrap();
        answering.join().unwrap();
        assert_eq!(echo, b"ping");
    });
}

#[test]
fn a_reset_that_a_held_write_finds_is_no_clean_end_for_the_reader() {
    on_a_worker(async {
        let (mut stream, peer) = connect().await;
        SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
        drop(peer);
        get_busy().await;
        stream.write_all(b"late").await.unwrap();
        while is_held(&stream) {
            yield_now().await;
        }
        assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn only_a_long_run_is_read_in_large_pieces() {
    on_a_worker(async {
        let (mut stream, mut peer) = connect().await;
        let sent = Vec::from_iter((0..4 << 20).map(|at: usize| (at % 251) as u8));
        let copy = sent.clone();
        thread::spawn(move || std::io::Write::write_all(&mut peer, &copy).map(|()| peer));
        let (mut read, mut buffer) = (Vec::new(), vec![0; 1 << 20]);
        while read.len() < sent.len() {
            let length = stream.read(&mut buffer).await.unwrap();
            assert!(
                (1..=USUAL_READ.max(read.len() as u64 / READS_A_RUN)).contains(&(length as u64))
            );
            read.extend_from_slice(&buffer[..length]);
        }
        assert!(read == sent);
    });
}
