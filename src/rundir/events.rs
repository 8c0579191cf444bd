//! A file of scalars that TensorBoard opens: `Event` messages in TFRecord's framing.

use crate::error::{Error, Result};
use prost::Message;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Message)]
struct Event {
    #[prost(double, tag = 1)]
    wall_time: f64,
    #[prost(uint64, tag = 2)]
    step: u64,
    #[prost(string, optional, tag = 3)]
    file_version: Option<String>,
    #[prost(message, optional, tag = 5)]
    summary: Option<Summary>,
    #[prost(message, optional, tag = 7)]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = 1)]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = 1)]
    tag: String,
    /// It is one of several kinds of value, so even 0 must be written.
    #[prost(float, optional, tag = 2)]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

const SESSION_START: i32 = 1;

/// Each event is written at once, so a killed process loses none.
#[derive(Debug)]
pub struct EventFile {
    path: PathBuf,
    file: File,
}

impl EventFile {
    /// Starts a new file in the folder. TensorBoard drops what its earlier files say of the steps
    /// after `step`, which a resumed run takes again.
    pub fn create(folder: &Path, step: u64) -> Result<Self> {
        // TensorBoard reads a folder's files in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{:.6}.steadygraph", now()));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let file = file.map_err(|cause| Error::io("create", &path, &cause))?;
        let mut events = Self { path, file };
        events.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        let session_log = Some(SessionLog { status: SESSION_START });
        events.write(Event { step: step + 1, session_log, ..Event::default() }).map(|()| events)
    }

    /// Logs named numbers at a step.
    pub fn add(&mut self, step: u64, scalars: &[(String, f64)]) -> Result<()> {
        let scalar =
            |(tag, value): &(String, f64)| Scalar { tag: tag.clone(), value: Some(*value as f32) };
        let summary = Some(Summary { values: scalars.iter().map(scalar).collect() });
        self.write(Event { step, summary, ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let data = Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (data.len() as u64).to_le_bytes();
        let record = [&length[..], &masked_crc(&length), &data, &masked_crc(&data)].concat();
        self.file.write_all(&record).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
