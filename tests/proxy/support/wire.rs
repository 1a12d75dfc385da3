//! HTTP/1.1 on a socket, for both sides. It shares no code with the proxy, and sends anything.

use std::{io, net::SocketAddr, time::Duration};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    net::TcpStream,
};

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn tcp(&self) -> Option<&TcpStream>;
}

impl Socket for TcpStream {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self)
    }
}

impl<S: Socket> Socket for tokio_rustls::server::TlsStream<S> {
    fn tcp(&self) -> Option<&TcpStream> {
        self.get_ref().0.tcp()
    }
}

impl<S: Socket> Socket for tokio_rustls::client::TlsStream<S> {
    fn tcp(&self) -> Option<&TcpStream> {
        self.get_ref().0.tcp()
    }
}

impl Socket for DuplexStream {
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }
}

/// How much of the current body is still to come.
#[derive(Clone, Copy)]
pub enum Framing {
    Length(usize),
    Chunked,
    UntilClose,
}

impl Framing {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        if headers.contains_key("transfer-encoding") {
            return Some(Self::Chunked);
        }
        only(headers, "content-length").map(|length| Self::Length(length.parse().unwrap()))
    }
}

/// The value of a header that must not be repeated.
pub fn only<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    assert!(headers.get_all(name).iter().count() <= 1, "{name} is repeated in {headers:?}");
    headers.get(name).map(|value| value.to_str().unwrap())
}

pub fn encode_head(first_line: &str, headers: &[(String, String)]) -> String {
    let fields: String = headers.iter().map(|(name, v)| format!("{name}: {v}\r\n")).collect();
    format!("{first_line}\r\n{fields}\r\n")
}

pub fn encode_chunk(data: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()
}

pub struct Wire {
    socket: Box<dyn Socket>,
    unread: BytesMut,
    pub framing: Framing,
    pub trailers: HeaderMap,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        let _ = socket.tcp().map(|tcp| tcp.set_nodelay(true));
        let (unread, trailers) = Default::default();
        Self { socket, unread, framing: Framing::Length(0), trailers }
    }

    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(Box::new(TcpStream::connect(address).await.unwrap()))
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.socket.write_all(bytes.as_ref()).await?;
        self.socket.flush().await
    }

    /// Shuts down the sending side only.
    pub async fn half_close(&mut self) {
        self.socket.shutdown().await.unwrap();
    }

    /// Makes the close, when this is dropped, a reset.
    pub fn spoil(&self) {
        let Some(tcp) = self.socket.tcp() else { return };
        let _ = socket2::SockRef::from(tcp).set_linger(Some(Duration::ZERO));
    }

    /// Resolves when the peer has closed the connection.
    pub async fn closed(&mut self) {
        while self.fill().await.is_ok() {}
    }

    pub async fn head(&mut self) -> io::Result<(String, HeaderMap)> {
        Ok((self.line().await?, self.fields().await?))
    }

    /// The next piece of the body. It is an error if the body breaks off.
    pub async fn piece(&mut self) -> io::Result<Option<Bytes>> {
        match self.framing {
            Framing::Length(0) => Ok(None),
            Framing::Length(left) => {
                let piece = self.up_to(left).await?;
                self.framing = Framing::Length(left - piece.len());
                Ok(Some(piece))
            }
            Framing::Chunked => self.chunk().await,
            Framing::UntilClose => match self.up_to(usize::MAX).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
                other => other.map(Some),
            },
        }
    }

    pub async fn body(&mut self) -> io::Result<Bytes> {
        let mut body = BytesMut::new();
        while let Some(piece) = self.piece().await? {
            body.extend_from_slice(&piece);
        }
        Ok(body.freeze())
    }

    pub async fn exactly(&mut self, length: usize) -> io::Result<Bytes> {
        while self.unread.len() < length {
            self.fill().await?;
        }
        Ok(self.unread.split_to(length).freeze())
    }

    pub async fn up_to(&mut self, length: usize) -> io::Result<Bytes> {
        if self.unread.is_empty() {
            self.fill().await?;
        }
        self.exactly(length.min(self.unread.len())).await
    }

    async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        let length = usize::from_str_radix(&self.line().await?, 16).map_err(io::Error::other)?;
        if length == 0 {
            self.trailers = self.fields().await?;
            self.framing = Framing::Length(0);
            return Ok(None);
        }
        Ok(Some(self.exactly(length + 2).await?.slice(..length)))
    }

    async fn fields(&mut self) -> io::Result<HeaderMap> {
        let mut fields = HeaderMap::new();
        while let Some((name, value)) = self.line().await?.split_once(':') {
            let value = value.trim().as_bytes().try_into().unwrap();
            fields.append(name.parse::<HeaderName>().unwrap(), value);
        }
        Ok(fields)
    }

    async fn line(&mut self) -> io::Result<String> {
        loop {
            if let Some(end) = memchr::memmem::find(&self.unread, b"\r\n") {
                let line = String::from_utf8_lossy(&self.unread[..end]).into_owned();
                self.unread.advance(end + 2);
                return Ok(line);
            }
            self.fill().await?;
        }
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.unread.reserve(64 * super::KIB);
        match self.socket.read_buf(&mut self.unread).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}

impl Drop for Wire {
    /// A process that another test is just starting holds a copy of every socket for a moment,
    /// so closing alone could tell the peer late.
    fn drop(&mut self) {
        let Some(socket) = self.socket.tcp().map(socket2::SockRef::from) else { return };
        if socket.linger().is_ok_and(|linger| linger.is_none()) {
            let _ = socket.shutdown(std::net::Shutdown::Write);
        }
    }
}
