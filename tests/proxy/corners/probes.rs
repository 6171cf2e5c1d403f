//! The probes of idle links, over a network that stops carrying one connection.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use testkit::{Client, Deployment, DeploymentBuilder, Proxy, wait_until};

use super::lone_master;

/// The connection that carries this key delivers it, and nothing after it.
const LAST_WORD: &str = "last-word";

/// A master that is reached through a forwarder, since no server can fail one connection silently.
struct Network {
    proxy: Proxy,
    _redis: Deployment,
    cut: Arc<Mutex<Option<Cut>>>,
}

struct Cut {
    server: TcpStream,
    withheld: Vec<u8>,
}

impl Network {
    fn start(deployment: DeploymentBuilder) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let monitor = format!("sentinel monitor forwarded 127.0.0.1 {port} 1");
        let redis = deployment.sentinel_config(&monitor).start();
        let (cut, master) = (Arc::default(), redis.master().address());
        let shared = Arc::clone(&cut);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (master, cut) = (master.clone(), Arc::clone(&shared));
                thread::spawn(move || forward(&near, &TcpStream::connect(master)?, &cut));
            }
        });
        let proxy = Proxy::builder(crate::BINARY)
            .follow_at(&redis.sentinel(0).address(), "forwarded")
            .start();
        Self {
            proxy,
            _redis: redis,
            cut,
        }
    }

    /// Returns once the client's link has sent a probe that the master will not get.
    fn cut(&self, client: &mut Client) {
        assert_eq!(client.call(["EXISTS", LAST_WORD]), 0);
        wait_until("the link to be probed", || self.withholds("HELLO"));
    }

    fn withholds(&self, word: &str) -> bool {
        let cut = self.cut.lock().unwrap();
        cut.as_ref().is_some_and(|cut| has(&cut.withheld, word))
    }

    fn mend(&self) {
        let mut cut = self.cut.lock().unwrap();
        let Cut { server, withheld } = cut.take().unwrap();
        // The proxy may have given the link up.
        let _ = (&server).write_all(&withheld);
    }
}

fn forward(mut near: &TcpStream, mut far: &TcpStream, cut: &Mutex<Option<Cut>>) -> io::Result<()> {
    let (mut replies, mut back) = (far.try_clone()?, near.try_clone()?);
    thread::spawn(move || io::copy(&mut replies, &mut back));
    let (mut buffer, mut chosen) = ([0; 4096], false);
    while let Ok(length @ 1..) = near.read(&mut buffer) {
        let (bytes, mut cut) = (&buffer[..length], cut.lock().unwrap());
        match cut.as_mut().filter(|_| chosen) {
            Some(cut) => cut.withheld.extend_from_slice(bytes),
            None => far.write_all(bytes)?,
        }
        if has(bytes, LAST_WORD) {
            let (server, withheld) = (far.try_clone()?, Vec::new());
            (*cut, chosen) = (Some(Cut { server, withheld }), true);
        }
    }
    far.shutdown(Shutdown::Both)
}

fn has(bytes: &[u8], word: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(word)
}

fn assert_no_write_meets_the_dead_link(opening: &str) {
    let network = Network::start(lone_master());
    let mut client = network.proxy.client();
    assert_eq!(client.run(opening), "OK");
    network.cut(&mut client);
    // A link is avoided once it has owed a reply for 250 ms.
    thread::sleep(Duration::from_secs(1));
    assert_eq!(client.run("INCR n"), 1);
    assert!(!network.withholds("INCR"));
}

#[test]
fn a_shared_link_that_dies_silently_while_idle_gets_no_write() {
    assert_no_write_meets_the_dead_link("SET warm 1");
}

#[test]
fn a_private_link_that_dies_silently_while_idle_gets_no_write() {
    assert_no_write_meets_the_dead_link("CLIENT SETNAME private");
}

#[test]
fn a_probe_stays_out_of_a_transaction_where_hello_is_renamed() {
    let network = Network::start(lone_master().node_config("rename-command HELLO \"\""));
    let mut client = network.proxy.client();
    assert_eq!(client.run("CLIENT SETNAME private"), "OK");
    network.cut(&mut client);
    client.send(["MULTI"]);
    // The worker has read that by the time that it answers a newer client.
    assert_eq!(network.proxy.client().run("QUIT"), "OK");
    network.mend();
    assert_eq!(client.read(), "OK");
    assert_eq!(client.run("INCR n"), "QUEUED");
    assert_eq!(client.run("EXEC").items(), [1]);
}
