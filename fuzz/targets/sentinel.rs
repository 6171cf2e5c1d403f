//! What sentinels send, and addresses as operators type them.
//!
//! The codec and the events are private to their modules, so their sources are included here.
#![no_main]

#[path = "../../src/sentinel/codec.rs"]
mod codec;
#[path = "../../src/discovery/event.rs"]
mod event;

use masterline::address;
use masterline::config::Endpoint;
use masterline::sentinel::query;
use strum::IntoEnumIterator;
use tokio_util::codec::Decoder;

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (mut codec, mut buffer) = (codec::Codec::default(), bytes::BytesMut::new());
    for piece in input.1.chunks(usize::from(input.0) + 1) {
        buffer.extend_from_slice(piece);
        if codec.decode(&mut buffer).is_err() {
            break;
        }
    }
    let text = String::from_utf8_lossy(input.1);
    for channel in event::Channel::iter() {
        let event = event::Event::parse(channel, &text, "my master");
        assert!(event.is_none() || text.contains("my master "));
        let _ = (
            event.map(|event| event.is_about_roster()),
            channel.is_abort(),
            channel.is_essential(),
        );
    }
    if let Ok(parsed) = text.parse::<address::Address>() {
        assert_eq!(
            parsed.to_string().parse::<address::Address>().ok(),
            Some(parsed)
        );
    }
    let _ = text.parse::<Endpoint>();
});
