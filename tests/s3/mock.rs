//! A small S3 on loopback, with the bucket `b` and faults that can be switched on. Like some real
//! stores, it has no `DeleteObjects`, forgets a completed upload, and answers 404 to a second DELETE.

use crate::environment::Environment;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    Head,
    Get,
    List,
    Put,
    Delete,
    CreateUpload,
    PutPart,
    CompleteUpload,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The request's body is never read.
    StallRequest,
    /// The request takes effect, and is never answered.
    StallAnswer,
    /// Half of the answer's body is sent.
    StallBody,
    /// The request has no effect, and gets this status and error code.
    Refuse(u16, &'static str),
}

#[derive(Clone, Default)]
pub(crate) struct Object {
    bytes: Vec<u8>,
    /// Header lines.
    metadata: String,
}

#[derive(Default)]
pub(crate) struct State {
    objects: BTreeMap<String, Object>,
    upload: Option<(Object, BTreeMap<String, Vec<u8>>)>,
    /// Each strikes one request.
    pub(crate) faults: Vec<(Call, Fault)>,
    pub(crate) calls: Vec<Call>,
    /// Each body crosses the link in a hundred pieces, with this pause before each.
    pub(crate) pause: Duration,
    pub(crate) policy: Option<Policy>,
}

/// Patterns, which may end in `*`. Under a policy, a missing key gives 403.
pub(crate) struct Policy {
    pub(crate) keys: &'static [&'static str],
    pub(crate) listed_prefixes: &'static [&'static str],
}

pub(crate) struct Mock {
    state: Arc<Mutex<State>>,
    pub(crate) environment: Environment,
}

impl Mock {
    pub(crate) fn start() -> Self {
        let (environment, listener) =
            (Environment::lock(), TcpListener::bind("127.0.0.1:0").unwrap());
        environment.set("NO_PROXY", "127.0.0.1");
        environment.remove_if(|name| name.as_encoded_bytes().starts_with(b"AWS_"));
        environment.set("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap()));
        // With these set, the client never looks for credentials on the network.
        environment.set("AWS_ACCESS_KEY_ID", "mock");
        environment.set("AWS_SECRET_ACCESS_KEY", "mock");
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { state, environment }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn put(&self, key: &str, bytes: Vec<u8>) {
        self.state().objects.insert(key.into(), Object { bytes, ..Object::default() });
    }

    pub(crate) fn checkpoint_count(&self) -> usize {
        self.state().objects.keys().filter(|key| key.ends_with(".safetensors")).count()
    }
}

struct Request {
    call: Call,
    key: String,
    query: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
}

/// A status, header lines and a body.
type Answer = (u16, String, Vec<u8>);

fn read_head(from: &mut impl BufRead) -> Option<Request> {
    let mut lines = from.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let (method, rest) = first.split_once(' ')?;
    let url = reqwest::Url::parse(&format!("http://127.0.0.1{}", rest.split(' ').next()?)).ok()?;
    let query: BTreeMap<_, _> = url.query_pairs().into_owned().collect();
    let call = match (method, query.contains_key("uploadId")) {
        ("GET", _) if query.contains_key("list-type") => Call::List,
        ("POST", _) if query.contains_key("uploads") => Call::CreateUpload,
        ("HEAD", _) => Call::Head,
        ("GET", _) => Call::Get,
        ("PUT", false) => Call::Put,
        ("PUT", true) => Call::PutPart,
        ("POST", true) => Call::CompleteUpload,
        ("DELETE", false) => Call::Delete,
        _ => Call::Other,
    };
    let header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.into(), value.into()));
    let key = url.path().strip_prefix("/b/").unwrap_or_default().into();
    Some(Request { call, key, query, headers: lines.filter_map(header).collect() })
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut from = BufReader::new(stream);
    while let Some(request) = read_head(&mut from) {
        let (fault, pause) = {
            let mut state = state.lock().unwrap();
            state.calls.push(request.call);
            let due = state.faults.iter().position(|(call, _)| *call == request.call);
            (due.map(|index| state.faults.remove(index).1), state.pause)
        };
        let piece = |length: usize| length.div_ceil(100).max(1024);
        let stall_on = |due| {
            while fault == Some(due) {
                thread::park();
            }
        };
        stall_on(Fault::StallRequest);
        let length = request.headers.get("content-length").map_or(0, |text| text.parse().unwrap());
        let mut body = vec![0; length];
        for part in body.chunks_mut(piece(length)) {
            thread::sleep(pause);
            from.read_exact(part)?;
        }
        let (status, headers, body) = match fault {
            Some(Fault::Refuse(status, code)) => refusal(status, code),
            _ => state.lock().unwrap().answer(&request, body),
        };
        stall_on(Fault::StallAnswer);
        let head = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        stream.write_all(head.as_bytes())?;
        let body = if request.call == Call::Head { &[][..] } else { &body };
        for half in <[_; 2]>::from(body.split_at(body.len() / 2)) {
            for part in half.chunks(piece(body.len())) {
                thread::sleep(pause);
                stream.write_all(part)?;
            }
            stall_on(Fault::StallBody);
        }
    }
    Ok(())
}

fn refusal(status: u16, code: &str) -> Answer {
    (status, String::new(), format!("<Error><Code>{code}</Code></Error>").into())
}

/// No test rewrites an object while it is read.
const ETAG: &str = "etag: \"1\"\r\n";

impl State {
    fn allows(&self, request: &Request) -> bool {
        let Some(policy) = &self.policy else { return true };
        let matches = |patterns: &[&str], text: &str| {
            patterns.iter().any(|pattern| {
                pattern.strip_suffix('*').map_or(*pattern == text, |start| text.starts_with(start))
            })
        };
        match request.call {
            Call::List => {
                matches(policy.listed_prefixes, request.query.get("prefix").map_or("", |p| p))
            }
            Call::Head | Call::Get if !self.objects.contains_key(&request.key) => false,
            _ => matches(policy.keys, &request.key),
        }
    }

    fn answer(&mut self, request: &Request, bytes: Vec<u8>) -> Answer {
        if !self.allows(request) {
            return refusal(403, "AccessDenied");
        }
        let done = |xml: &str| (200, ETAG.into(), xml.into());
        let key = request.key.clone();
        match request.call {
            Call::List => done(&self.listing(&request.query)),
            Call::Head | Call::Get => match self.objects.get(&key) {
                Some(object) => object.read(request.headers.get("range")),
                None => refusal(404, "NoSuchKey"),
            },
            Call::Put => {
                self.objects.insert(key, Object { bytes, ..Object::default() });
                done("")
            }
            Call::Delete => {
                self.objects.remove(&key).map_or(refusal(404, "NoSuchKey"), |_| done(""))
            }
            Call::CreateUpload => {
                let own =
                    request.headers.iter().filter(|(name, _)| name.starts_with("x-amz-meta-"));
                let metadata = own.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                self.upload = Some((Object { bytes, metadata }, BTreeMap::new()));
                done("<Result><UploadId>1</UploadId></Result>")
            }
            Call::PutPart | Call::CompleteUpload if self.upload.is_none() => {
                refusal(404, "NoSuchUpload")
            }
            Call::PutPart => {
                self.upload.as_mut().unwrap().1.insert(request.query["partNumber"].clone(), bytes);
                done("")
            }
            Call::CompleteUpload => {
                let (mut object, parts) = self.upload.take().unwrap();
                parts.values().for_each(|part| object.bytes.extend_from_slice(part));
                self.objects.insert(key, object);
                done("<Result><ETag>1</ETag></Result>")
            }
            Call::Other => refusal(405, "MethodNotAllowed"),
        }
    }

    /// Pages are short, so that some hold nothing but stray keys.
    fn listing(&self, query: &BTreeMap<String, String>) -> String {
        const PAGE: usize = 3;
        let prefix = query.get("prefix").map_or("", |prefix| prefix);
        let names = self.objects.keys().filter_map(|key| key.strip_prefix(prefix));
        let names: BTreeSet<_> =
            names.map(|name| name.split_inclusive('/').next().unwrap_or("")).collect();
        let start = query.get("continuation-token").map_or(0, |token| token.parse().unwrap());
        let mut xml = format!("<ListBucketResult><Prefix>{prefix}</Prefix>");
        for name in names.iter().skip(start).take(PAGE) {
            let key = format!("{prefix}{name}");
            let escape = |c: char| match c.is_control() || "<&".contains(c) {
                true => format!("&#x{:x};", c as u32),
                false => c.into(),
            };
            let escaped: String = key.chars().map(escape).collect();
            xml += &match name.ends_with('/') {
                true => format!("<CommonPrefixes><Prefix>{escaped}</Prefix></CommonPrefixes>"),
                false => format!(
                    "<Contents><Key>{escaped}</Key><Size>{}</Size><ETag>1</ETag>\
                     <LastModified>2020-01-01T00:00:00Z</LastModified></Contents>",
                    self.objects[&key].bytes.len()
                ),
            };
        }
        if start + PAGE < names.len() {
            xml += &format!("<NextContinuationToken>{}</NextContinuationToken>", start + PAGE);
        }
        xml + "</ListBucketResult>"
    }
}

impl Object {
    fn read(&self, range: Option<&String>) -> Answer {
        let headers = format!("{ETAG}{}", self.metadata);
        let Some(range) = range.and_then(|range| range.strip_prefix("bytes=")) else {
            return (200, headers, self.bytes.clone());
        };
        let (first, last) = range.split_once('-').unwrap();
        let part = self.bytes[first.parse().unwrap()..=last.parse().unwrap()].to_vec();
        (206, format!("{headers}content-range: bytes {range}/{}\r\n", self.bytes.len()), part)
    }
}
