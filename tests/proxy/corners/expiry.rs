//! A wait that expires for a reason of one client's own fails no other client's request.

use testkit::{Deployment, Value, server_lacks};

use crate::proxy_for;

#[test]
fn a_redirect_to_a_client_without_a_link_fails_nobody_else() {
    if server_lacks("RESET", 6, 2) {
        return;
    }
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).route("hold_timeout = '2s'").start();
    let [mut target, mut tracker] = [(); 2].map(|()| proxy.client());
    let id = target.run("CLIENT ID").int();
    let track = format!("CLIENT TRACKING ON REDIRECT {id}");
    assert_eq!(
        tracker.pipeline(&[&track, "CLIENT TRACKING OFF"]),
        ["OK", "OK"]
    );
    // The target keeps its id, and gives up its link.
    assert_eq!(target.run("RESET"), "RESET");
    // Each of these will need a link that is not open yet.
    let mut others = [(); 8].map(|()| proxy.client());
    for other in &mut others {
        assert_eq!(other.run("PING"), "PONG");
    }

    // Whether this succeeds, fails or closes the tracker is the tracker's affair.
    let _ = tracker.try_call(track.split(' '));

    for other in &mut others {
        other.send_all(&["WATCH k", "GET k"]);
    }
    for other in &mut others {
        assert_eq!(other.read(), "OK");
        assert_eq!(other.read(), Value::Null);
    }
}
