//! The metrics, dashboards and alerts against a real Prometheus.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::UNIX_EPOCH;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use testkit::{Deployment, Load, Port, Process, Proxy, http_get, scratch_dir, wait_until};

use crate::proxy_for;

#[test]
fn promtool_accepts_the_configuration_and_the_alerts_pass_their_tests() {
    succeed(promtool(&["check", "config", "dashboards/prometheus.yml"]));
    succeed(promtool(&[
        "test",
        "rules",
        "tests/monitoring/alerts.test.yml",
    ]));
}

#[test]
fn every_query_returns_data_from_two_proxies_and_two_failovers() {
    let (redis, dir) = (Deployment::start(), scratch_dir());
    let proxies = [(); 2].map(|()| proxy_for(&redis).start());
    let loads = proxies
        .each_ref()
        .map(|proxy| Load::builder(proxy.endpoint()).start());
    let prometheus = Prometheus::start(&proxies, dir.path());
    prometheus.wait_value("sum(masterline_sentinels_subscribed)", 6.0);

    proxies[0].client().run("GET").assert_error("ERR");
    redis.failover(1);
    let master = redis.wait_settled();
    master.kill();
    redis.wait_switch(master);
    loads.iter().for_each(Load::wait_flowing);
    prometheus.wait_value("sum(masterline_failovers_total)", 4.0);
    prometheus.wait_value(
        r#"count(ALERTS{alertname="MasterlineFailover", alertstate="firing"})"#,
        2.0,
    );

    let [overview, failover] = ["overview", "failover"].map(|name| {
        let text = fs::read_to_string(format!("dashboards/{name}.json")).unwrap();
        serde_json::from_str::<Value>(&text).unwrap()
    });
    prometheus.assert_filled(&overview);
    prometheus.assert_filled(&failover);

    // Both proxies saw both failovers, and each counts once.
    let count = |dashboard: &Value, target: usize| {
        let panel = list(&dashboard["panels"])
            .iter()
            .find(|panel| panel["title"] == "Failovers");
        prometheus.values(&panel.unwrap()["targets"][target])
    };
    assert_eq!(count(&overview, 0), [2.0]);
    assert_eq!([count(&failover, 0), count(&failover, 1)], [[1.0], [1.0]]);

    for rule in list(&prometheus.api("rules?type=alert")["groups"][0]["rules"]) {
        assert_eq!(rule["health"], "ok", "{rule}");
        for alert in list(&rule["alerts"]) {
            let description = alert["annotations"]["description"].as_str().unwrap();
            assert!(description.contains("mymaster"), "{alert}");
        }
    }

    let scrape = dir.path().join("scrape");
    fs::write(&scrape, proxies[0].get("/metrics").body).unwrap();
    let mut check = promtool(&["check", "metrics"]);
    check.stdin(File::open(scrape).unwrap());
    succeed(check);
}

struct Prometheus {
    _process: Process,
    port: Port,
    started: f64,
}

impl Prometheus {
    /// Runs the shipped configuration, with these targets and a shorter interval.
    fn start(proxies: &[Proxy], dir: &Path) -> Self {
        let targets: Vec<_> = proxies.iter().map(Proxy::admin_address).collect();
        let config = fs::read_to_string("dashboards/prometheus.yml").unwrap();
        let config = config.replace(r#"["masterline:9479"]"#, &format!("{targets:?}"));
        assert!(config.contains(&targets[0]), "the target was not replaced");
        fs::write(dir.join("prometheus.yml"), config.replace(": 5s", ": 1s")).unwrap();
        fs::copy("dashboards/alerts.yml", dir.join("alerts.yml")).unwrap();

        let (port, started) = (Port::reserve(), now());
        let mut command = Command::new("prometheus");
        command.current_dir(dir).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={}", port.address()),
        ]);
        let process = Process::spawn("prometheus", command);
        process.wait_alive("to be ready", || {
            http_get(&port.address(), "/-/ready").is_ok_and(|response| response.status == 200)
        });
        Self {
            _process: process,
            port,
            started,
        }
    }

    fn assert_filled(&self, dashboard: &Value) {
        for variable in &list(&dashboard["templating"]["list"])[1..] {
            let query = variable["query"].as_str().unwrap();
            let (selector, label) = query
                .trim_start_matches("label_values(")
                .rsplit_once(", ")
                .unwrap();
            let path = format!(
                "label/{}/values?match[]={}",
                label.trim_end_matches(')'),
                expand(selector)
            );
            assert!(!list(&self.api(&path)).is_empty(), "no values for {query}");
        }
        let panels = list(&dashboard["panels"])
            .iter()
            .filter(|panel| panel["type"] != "row");
        let targets = panels.flat_map(|panel| list(&panel["targets"]));
        for target in targets.chain(list(&dashboard["annotations"]["list"])) {
            wait_until(&format!("data from {}", target["expr"]), || {
                self.values(target).iter().any(|value| value.is_finite())
            });
        }
    }

    /// Runs a query as Grafana would: for an instant, or over the dashboard's time.
    fn values(&self, target: &Value) -> Vec<f64> {
        let query = expand(target["expr"].as_str().unwrap());
        let path = match target["instant"].as_bool() {
            Some(true) => format!("query?query={query}"),
            _ => format!(
                "query_range?query={query}&start={}&end={}&step=1",
                self.started,
                now()
            ),
        };
        let data = self.api(&path);
        let points = list(&data["result"])
            .iter()
            .flat_map(|series| match series.get("value") {
                Some(point) => std::slice::from_ref(point),
                None => list(&series["values"]),
            });
        points
            .map(|point| point[1].as_str().unwrap().parse().unwrap())
            .collect()
    }

    #[track_caller]
    fn wait_value(&self, query: &str, value: f64) {
        let target = serde_json::json!({"expr": query, "instant": true});
        wait_until(&format!("{query} to be {value}"), || {
            self.values(&target) == [value]
        });
    }

    fn api(&self, path: &str) -> Value {
        let response = http_get(&self.port.address(), &format!("/api/v1/{path}")).unwrap();
        assert_eq!(response.status, 200, "{path}: {}", response.body);
        response.json()["data"].take()
    }
}

/// Fills in Grafana's variables, and encodes the query for a URL.
fn expand(query: &str) -> String {
    let variables = [
        ("$job", ".+"),
        ("$instance", ".+"),
        ("$route", ".+"),
        ("$__rate_interval", "4s"),
        ("$__range", "1h"),
    ];
    let fill = |query: String, (name, value)| query.replace::<&str>(name, value);
    let query = variables.into_iter().fold(query.to_owned(), fill);
    utf8_percent_encode(&query, NON_ALPHANUMERIC).to_string()
}

fn promtool(args: &[&str]) -> Command {
    let mut command = Command::new("promtool");
    command.args(args);
    command
}

#[track_caller]
fn succeed(mut command: Command) {
    let output = command.output().expect("cannot run promtool");
    let text = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&text)
    );
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().expect("not a list")
}

fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}
