//! The status page in Chromium. It is loaded once, and must follow what happens by itself.

use std::time::Duration;

use serde_json::json;
use testkit::{Deployment, Load, PATIENCE, Proxy, wait_until};

use crate::browser::Browser;
use crate::{host, proxy_for};

const MARKUP: &str = "<img/src=x/onerror=window.ran=1></h2><b>&amp;";

#[test]
fn it_follows_a_crash_live_and_markup_in_the_name_stays_text() {
    let redis = Deployment::builder()
        .name(MARKUP)
        .down_after(PATIENCE)
        .start();
    let proxy = proxy_for(&redis).start();
    let page = open(&proxy);
    page.wait_text(".state", "Serving");
    page.wait_text("h3", "3 OF 3 AGREE");
    assert_eq!(page.texts("h2"), [MARKUP]);

    let old = redis.master();
    old.kill();
    page.wait_text(".state", "No master");
    page.wait_text(".route .notice", &old.address());
    page.screenshot("status-no-master");

    redis.set_down_after(Duration::from_secs(1));
    let new = redis.wait_switch(old);
    page.wait_text(".state", "Serving");
    page.wait_text(".node.master", &new.address());
    page.wait_text(".incident h4", "Unplanned failover");

    // Sentinel's events repeat the name, and a log that is opened stays open.
    page.eval("document.querySelector('summary').click()");
    let uptime = page.texts("#process");
    wait_until("another update", || page.texts("#process") != uptime);
    page.wait_text(
        "details[open] td",
        &format!("{MARKUP} 127.0.0.1 {}", old.port()),
    );
    assert_eq!(page.texts("main img, main b"), [""; 0]);
    assert_eq!(page.eval("window.ran"), json!(null));
    page.screenshot("status-markup");

    let foreign =
        "performance.getEntriesByType('resource').filter((r) => !r.name.startsWith(origin))";
    assert_eq!(page.eval(foreign), json!([]));
    assert_eq!(page.console(), json!([]));

    proxy.kill();
    page.wait_text(".notice", "Masterline does not answer");
    proxy.respawn();
    wait_until("the page to show the new process", || {
        page.texts(".notice, .incident").is_empty()
    });
}

#[test]
fn it_shows_each_failovers_phases_cost_and_verdict_in_any_scheme_and_width() {
    let spread = |redis: testkit::DeploymentBuilder, index| {
        (redis.place_node(index, host(11 + index))).place_sentinel(index, host(21 + index))
    };
    let redis = (0..3).fold(Deployment::builder(), spread).start();
    let proxy = proxy_for(&redis).start();
    let page = open(&proxy);
    proxy.wait_metric("masterline_sentinels_subscribed", 3.0);
    let _load = Load::builder(proxy.endpoint()).start();

    let crashed = redis.master();
    crashed.kill();
    redis.wait_switch(crashed);
    crashed.restart();
    redis.wait_settled();
    redis.failover(1);
    redis.wait_settled();
    page.wait_text(".incident:first-child h4", "Planned failover");
    page.wait_text(
        ".incident:first-child .verdict",
        "No acknowledged write lost",
    );

    let status = proxy.get("/status").json();
    let incidents = status["routes"][0]["incidents"].as_array().unwrap();
    assert_eq!(page.texts(".incident").len(), incidents.len());
    for (place, incident) in (1..).zip(incidents.iter().rev()) {
        let within =
            |selector: &str| page.texts(&format!(".incident:nth-child({place}) {selector}"));
        let phases = incident["phases"].as_array().unwrap().iter();
        let phases: Vec<_> = phases
            .map(|phase| phase["phase"].as_str().unwrap())
            .collect();
        let lanes = within(".lane:not(.paused, .heard) > :first-child").join(" ");
        assert_eq!(lanes.to_lowercase(), phases.join(" "));
        let shown = seconds(&within(".pause")[0]);
        assert!((shown - incident["duration_seconds"].as_f64().unwrap()).abs() <= 0.006);
        if let Some(held) = incident["cost"]["held"].as_u64() {
            assert_eq!(within("dd")[0].replace(',', ""), held.to_string());
        }
    }

    let mut backgrounds = Vec::new();
    for (width, scheme) in [(1120, "light"), (1120, "dark"), (390, "light")] {
        page.emulate(width, scheme);
        assert_eq!(page.eval("document.documentElement.scrollWidth"), width);
        backgrounds.push(page.eval("getComputedStyle(document.body).backgroundColor"));
        page.screenshot(&format!("status-{scheme}-{width}"));
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(page.console(), json!([]));
}

fn open(proxy: &Proxy) -> Browser {
    let page = Browser::open(&format!("http://{}/", proxy.admin_address()));
    page.emulate(1120, "light");
    page
}

fn seconds(text: &str) -> f64 {
    let (number, unit) = text.split_once(' ').unwrap();
    number.parse::<f64>().unwrap() / if unit == "ms" { 1000.0 } else { 1.0 }
}
