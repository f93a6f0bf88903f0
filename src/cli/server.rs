//! The HTTP server of `--listen`. Only its own threads touch a socket, so no client can hold up tracing.

use std::io::Cursor;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use rdtrace::{Error, Result};
use tiny_http::{Header, Method, Request, Response, StatusCode};

/// How many scrapes are answered at once.
const WORKERS: usize = 4;
/// A client that reads nothing for this long is dropped.
const PATIENCE: TimeVal = TimeVal::new(10, 0);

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

    fn start(address: &str) -> std::result::Result<Server, Box<dyn std::error::Error + Send + Sync>> {
        let listener = TcpListener::bind(address)?;
        // Accepted sockets inherit it.
        setsockopt(&listener, sockopt::SendTimeout, &PATIENCE)?;
        let address = listener.local_addr()?;
        let server = Arc::new(tiny_http::Server::from_listener(listener, None)?);
        let (sender, scrapes) = mpsc::channel();
        for _ in 0..WORKERS {
            let (server, sender) = (server.clone(), sender.clone());
            thread::Builder::new().spawn(move || server.incoming_requests().for_each(|it| respond(it, &sender)))?;
        }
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

fn respond(request: Request, scrapes: &Sender<Scrape>) {
    let refusal = |status: u16, why: &str| (status, Arc::from(why.as_bytes()));
    let (status, body) = match (request.method(), request.url().split('?').next()) {
        (Method::Get | Method::Head, Some("/" | "/metrics")) => {
            let (scrape, answer) = mpsc::channel();
            let _ = scrapes.send(scrape);
            answer.recv().map_or_else(|_| refusal(503, "Tracing has ended.\n"), |body| (200, body))
        }
        (Method::Get | Method::Head, _) => refusal(404, "The metrics are at /metrics.\n"),
        _ => refusal(405, "Use GET.\n"),
    };
    let headers = [("Content-Type", "text/plain; version=0.0.4; charset=utf-8"), ("X-Content-Type-Options", "nosniff")];
    let headers = headers.into_iter().flat_map(|(name, value)| Header::from_bytes(name, value)).collect();
    let length = body.len();
    // A client that has gone needs no answer.
    let _ = request.respond(Response::new(StatusCode(status), headers, Cursor::new(body), Some(length), None));
}
