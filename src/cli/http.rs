//! As much of HTTP as a scrape needs: one request on a connection, and one answer.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

/// How long a client has to send its whole request, and how long it may read nothing of the answer.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: usize = 16 << 10;

pub(super) struct Request {
    pub method: String,
    /// Without the query.
    pub path: String,
}

/// Reads the head of a request. Gives `None` if what comes is not one.
pub(super) fn read(mut stream: &TcpStream) -> io::Result<Option<Request>> {
    let (mut bytes, mut length, deadline) = (vec![0; LONGEST_REQUEST], 0, Instant::now() + PATIENCE);
    while length < bytes.len() {
        // This fails once no time is left.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match stream.read(&mut bytes[length..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            read => length += read?,
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&bytes[..length]), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) => {}
            (Ok(_), Some(method), Some(target)) => {
                let path = target.split_once('?').map_or(target, |(path, _)| path);
                return Ok(Some(Request { method: method.into(), path: path.into() }));
            }
            _ => break,
        }
    }
    Ok(None)
}

/// Sends an answer and ends the connection. `status` is such as `200 OK`.
pub(super) fn answer(mut stream: &TcpStream, status: &str, body: &[u8], sends_body: bool) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\
         Allow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(head.as_bytes())?;
    stream.write_all(if sends_body { body } else { &[] })?;
    stream.shutdown(Shutdown::Write)
}
