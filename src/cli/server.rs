//! The HTTP server of `--listen`. Only its own threads touch a socket, so no client can hold up tracing.
//!
//! Each connection has a thread. Their number is bounded, and a new connection takes the place of the oldest one that has
//! not sent a request. So idle clients can use up neither the descriptors nor the threads, and cannot keep a scrape out.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use rdtrace::{Error, Result};

use super::http;

/// How many connections may be waiting to send their request, and how many may be being answered.
const MOST_IDLE: usize = 32;
const MOST_ANSWERS: usize = 16;
/// The pause after a failure to accept, which is usually for want of descriptors.
const RETRY: Duration = Duration::from_millis(50);

/// Where the text for one request is to be sent.
pub(super) type Scrape = Sender<Arc<[u8]>>;

pub(super) struct Server {
    address: SocketAddr,
    scrapes: Receiver<Scrape>,
}

impl Server {
    /// A port with no host is on loopback.
    pub fn bind(given: &str) -> Result<Server> {
        let port = given.strip_prefix(':').unwrap_or(given);
        let address = if port.bytes().all(|byte| byte.is_ascii_digit()) { &format!("127.0.0.1:{port}") } else { given };
        Server::start(address).map_err(|error| {
            Error::Input(format!("cannot listen on {address}: {error}; give a free address such as 127.0.0.1:9464"))
        })
    }

    fn start(address: &str) -> io::Result<Server> {
        let (listener, (sender, scrapes)) = (TcpListener::bind(address)?, mpsc::channel());
        let address = listener.local_addr()?;
        thread::Builder::new().spawn(move || accept(&listener, &sender))?;
        Ok(Server { address, scrapes })
    }

    pub fn url(&self) -> String {
        format!("http://{}/metrics", self.address)
    }

    /// The requests that have come since the last call.
    pub fn waiting(&self) -> Vec<Scrape> {
        self.scrapes.try_iter().collect()
    }

    pub fn answer(scrapes: Vec<Scrape>, body: Vec<u8>) {
        let body: Arc<[u8]> = body.into();
        scrapes.into_iter().for_each(|scrape| _ = scrape.send(body.clone()));
    }
}

/// A client. Its thread owns it, so the socket is closed when the thread ends.
struct Connection {
    stream: TcpStream,
    has_asked: AtomicBool,
}

fn accept(listener: &TcpListener, scrapes: &Sender<Scrape>) {
    let mut connections: Vec<Weak<Connection>> = Vec::new();
    for stream in listener.incoming() {
        let Ok(stream) = stream else {
            thread::sleep(RETRY);
            continue;
        };
        make_room(&mut connections);
        let (connection, scrapes) = (Arc::new(Connection { stream, has_asked: false.into() }), scrapes.clone());
        connections.push(Arc::downgrade(&connection));
        // If there is no thread to be had, this client is dropped. One that has gone needs no answer.
        let _ = thread::Builder::new().spawn(move || respond(&connection, &scrapes));
    }
}

/// Ends the oldest connections of each kind, the idle ones and those that are being answered, when there are too many.
fn make_room(connections: &mut Vec<Weak<Connection>>) {
    let open = connections.iter().filter_map(Weak::upgrade);
    let (asked, idle): (Vec<_>, Vec<_>) = open.partition(|connection| connection.has_asked.load(SeqCst));
    connections.clear();
    for (kind, most) in [(asked, MOST_ANSWERS), (idle, MOST_IDLE)] {
        let (oldest, kept) = kind.split_at(kind.len().saturating_sub(most));
        oldest.iter().for_each(|connection| _ = connection.stream.shutdown(Shutdown::Both));
        connections.extend(kept.iter().map(Arc::downgrade));
    }
}

fn respond(Connection { stream, has_asked }: &Connection, scrapes: &Sender<Scrape>) -> io::Result<()> {
    let Some(request) = http::read(stream)? else {
        return http::answer(stream, "400 Bad Request", b"This is not a request of HTTP.\n", true);
    };
    let answer = |status, body: &[u8]| http::answer(stream, status, body, request.method != "HEAD");
    match (&*request.method, &*request.path) {
        ("GET" | "HEAD", "/" | "/metrics") => {
            let (scrape, exposition) = mpsc::channel();
            let _ = scrapes.send(scrape);
            has_asked.store(true, SeqCst);
            match exposition.recv() {
                Ok(body) => answer("200 OK", &body),
                Err(_) => answer("503 Service Unavailable", b"Tracing has ended.\n"),
            }
        }
        ("GET" | "HEAD", _) => answer("404 Not Found", b"The metrics are at /metrics.\n"),
        _ => answer("405 Method Not Allowed", b"Use GET.\n"),
    }
}
