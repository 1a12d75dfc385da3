//! HTTP/2: the scripted upstream's side, a caller's side, and bare frames for the rest.

use std::{future::poll_fn, io, net::SocketAddr, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use h2::{Reason, RecvStream, SendStream, client::SendRequest, server::SendResponse};
use http::{HeaderMap, HeaderName};
use tokio::net::TcpStream;

use super::*;

pub async fn serve_http2(
    stage: &Arc<Stage>,
    socket: Box<dyn Socket>,
    connection: usize,
    streams: u32,
) -> io::Result<()> {
    let handshake = h2::server::Builder::new().max_concurrent_streams(streams).handshake(socket);
    let mut server = handshake.await.map_err(io::Error::other)?;
    while let Some(Ok((request, respond))) = server.accept().await {
        let (stage, at) = (stage.clone(), Instant::now());
        tokio::spawn(async move {
            let (head, body) = request.into_parts();
            let (body, trailers) = collect(body, Some(&stage)).await.map_err(io::Error::other)?;
            let method = head.method.to_string();
            let target = head.uri.path_and_query().unwrap().to_string();
            let seen =
                Seen { method, target, headers: head.headers, body, trailers, at, connection };
            stage.play(seen, &mut Stream { respond, body: None }).await
        });
    }
    Ok(())
}

async fn collect(
    mut stream: RecvStream,
    reader: Option<&Stage>,
) -> Result<(Bytes, HeaderMap), h2::Error> {
    let (mut body, at) = (BytesMut::new(), Instant::now());
    while let Some(piece) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(piece.len())?;
        body.extend_from_slice(&piece);
        if let Some(reader) = reader {
            reader.pace(at, body.len()).await;
        }
    }
    Ok((body.freeze(), stream.trailers().await?.unwrap_or_default()))
}

fn header_map(fields: &Fields) -> HeaderMap {
    let parse = |(name, value): &(String, String)| {
        (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
    };
    fields.iter().map(parse).collect()
}

struct Stream {
    respond: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

impl Stream {
    fn send(&mut self, step: Step) -> Result<(), h2::Error> {
        match (step, &mut self.body) {
            (Step::Head { status, headers, body }, None) => {
                let mut response = http::Response::builder().status(status).body(()).unwrap();
                *response.headers_mut() = header_map(&headers);
                let stream = self.body.insert(self.respond.send_response(response, false)?);
                body.map_or(Ok(()), |body| stream.send_data(body, true))
            }
            (Step::Chunk(data), Some(body)) => body.send_data(data, false),
            (Step::End { trailers }, Some(body)) if trailers.is_empty() => {
                body.send_data(Bytes::new(), true)
            }
            (Step::End { trailers }, Some(body)) => body.send_trailers(header_map(&trailers)),
            (Step::Close, _) => self.fail(Reason::REFUSED_STREAM),
            (Step::Reset, _) => self.fail(Reason::INTERNAL_ERROR),
            _ => panic!("HTTP/2 has no such step here"),
        }
    }

    fn fail(&mut self, reason: Reason) -> Result<(), h2::Error> {
        self.respond.send_reset(reason);
        Err(reason.into())
    }
}

impl Link for Stream {
    async fn perform(&mut self, step: Step) -> io::Result<()> {
        self.send(step).map_err(io::Error::other)
    }

    async fn abandoned(&mut self) {
        let _ = poll_fn(|context| match &mut self.body {
            Some(body) => body.poll_reset(context),
            None => self.respond.poll_reset(context),
        })
        .await;
    }
}

/// A caller's HTTP/2 connection. Its clones share it.
#[derive(Clone)]
pub struct Http2(SendRequest<Bytes>);

impl Http2 {
    pub async fn connect(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    /// An error if the stream is reset, before the head or after it.
    pub async fn send(self, call: Call) -> Result<Answer, h2::Error> {
        let uri = format!("http://{}{}", call.host, call.target);
        let request = http::Request::builder().method(call.method.as_str()).uri(uri);
        let mut request = request.body(()).unwrap();
        *request.headers_mut() = header_map(&call.headers);
        let (response, mut upload) =
            self.0.ready().await?.send_request(request, call.body.is_none())?;
        if let Some(body) = call.body {
            upload.send_data(body, true)?;
        }
        let (head, body) = response.await?.into_parts();
        let (body, trailers) = collect(body, None).await?;
        Ok(Answer { status: head.status.as_u16(), headers: head.headers, body, trailers })
    }
}

/// A bare frame, for what the h2 crate is too well behaved to send.
pub struct Frame {
    pub kind: u8,
    pub stream: u32,
    pub payload: Bytes,
}

impl Frame {
    pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const GOAWAY: u8 = 7;

    pub const ACK: u8 = 1;
    pub const END_STREAM: u8 = 1;
    pub const END_HEADERS: u8 = 4;

    pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    pub async fn read(wire: &mut Wire) -> io::Result<Self> {
        let mut head = wire.exactly(9).await?;
        let payload = wire.exactly(head.get_uint(3) as usize).await?;
        let (kind, _flags) = (head.get_u8(), head.get_u8());
        Ok(Self { kind, stream: head.get_u32(), payload })
    }
}
