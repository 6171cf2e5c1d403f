//! The dashboards and alerts keep to the rules of Grafana's dashboard linter and of Prometheus's
//! mixins, and name only metrics that exist.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::metrics::documented;

const DASHBOARDS: [&str; 2] = [
    include_str!("../../../dashboards/overview.json"),
    include_str!("../../../dashboards/failover.json"),
];
const ALERTS: &str = include_str!("../../../dashboards/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../monitoring/alerts.test.yml");
const RUNBOOK: &str = include_str!("../../../docs/runbook.md");

#[test]
fn dashboards_are_fixed_and_templated_by_data_source_job_and_instance() {
    for dashboard in dashboards() {
        assert_eq!(dashboard["editable"], false);
        let [source, queries @ ..] = items(&dashboard["templating"]["list"]) else {
            panic!("no variables");
        };
        let expected = json!({"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"});
        assert_eq!(*source, expected);
        let labels: Vec<_> = queries.iter().map(|variable| &variable["label"]).collect();
        assert_eq!(labels, ["Job", "Instance", "Route"]);
        for variable in queries {
            assert_eq!(
                text(&variable["name"]),
                text(&variable["label"]).to_lowercase()
            );
            assert_eq!(variable["type"], "query");
            assert_eq!(variable["datasource"]["uid"], "${datasource}");
            assert_eq!(variable["multi"], true);
            assert_eq!(variable["allValue"], ".+");
            // On a change of the time range.
            assert_eq!(variable["refresh"], 2);
        }
    }
}

#[test]
fn panels_have_a_title_a_description_a_unit_a_query_and_a_place_of_their_own() {
    for dashboard in dashboards() {
        let (mut ids, mut cells) = (BTreeSet::new(), BTreeSet::new());
        for panel in items(&dashboard["panels"]) {
            let title = text(&panel["title"]);
            assert!(ids.insert(panel["id"].as_u64().unwrap()), "{title}");
            let [x, y, w, h] =
                ["x", "y", "w", "h"].map(|key| panel["gridPos"][key].as_u64().unwrap());
            for cell in (x..x + w).flat_map(|x| (y..y + h).map(move |y| (x, y))) {
                assert!(cell.0 < 24 && cells.insert(cell), "{title}");
            }
            if panel["type"] != "row" {
                text(&panel["description"]);
                text(&panel["fieldConfig"]["defaults"]["unit"]);
                assert_eq!(panel["datasource"]["uid"], "${datasource}", "{title}");
                assert!(!items(&panel["targets"]).is_empty(), "{title}");
            }
        }
    }
}

#[test]
fn queries_match_job_and_instance_and_take_the_rate_of_counters() {
    for dashboard in dashboards() {
        let panels = items(&dashboard["panels"]).iter();
        let targets = panels
            .filter_map(|panel| panel["targets"].as_array())
            .flatten();
        for query in targets.chain(items(&dashboard["annotations"]["list"])) {
            let query = text(&query["expr"]);
            assert!(metrics_in(query).count() > 0, "{query}");
            for (before, name, after) in metrics_in(query) {
                assert!(
                    after.starts_with(r#"{job=~"$job", instance=~"$instance""#),
                    "{query}"
                );
                let range = after.split_once('}').unwrap().1;
                let interval = range.starts_with("[$__rate_interval]");
                let rate = before.ends_with("rate(") && interval;
                let increase =
                    before.ends_with("increase(") && (interval || range.starts_with("[$__range]"));
                assert_eq!(
                    rate || increase,
                    kind_of(name) != "gauge",
                    "{name} in {query}"
                );
            }
        }
    }
}

#[test]
fn every_alert_has_a_severity_real_metrics_a_unit_test_and_a_runbook_entry() {
    let mut names = Vec::new();
    for rule in ALERTS.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(name.starts_with("Masterline"), "{name}");
        let severe = |level| rule.contains(&format!("{{severity: {level}}}"));
        assert!(
            ["critical", "warning", "info"].into_iter().any(severe),
            "{name}"
        );
        let link = format!("runbook: docs/runbook.md#{}\n", name.to_lowercase());
        for part in ["summary: ", "description: ", &link] {
            assert!(rule.contains(part), "{name} lacks {part}");
        }
        let kinds: Vec<_> = metrics_in(rule).map(|(_, name, _)| kind_of(name)).collect();
        assert!(!kinds.is_empty(), "{name}");
        assert!(
            ALERT_TESTS.contains(&format!("alertname=\"{name}\"")),
            "{name} has no test"
        );
        names.push(name);
    }
    let entries = RUNBOOK.lines().filter_map(|line| line.strip_prefix("### "));
    assert_eq!(entries.collect::<Vec<_>>(), names);
}

fn dashboards() -> [Value; 2] {
    DASHBOARDS.map(|text| serde_json::from_str(text).unwrap())
}

/// Each metric's name, with the text before and after it.
fn metrics_in(text: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let starts = text
        .match_indices("masterline_")
        .chain(text.match_indices("process_"));
    starts.map(|(start, _)| {
        let (before, rest) = text.split_at(start);
        let length = rest.find(|c: char| !c.is_ascii_lowercase() && c != '_');
        let (name, after) = rest.split_at(length.unwrap_or(rest.len()));
        (before, name, after)
    })
}

#[track_caller]
fn kind_of(name: &str) -> String {
    let families = documented();
    let mut candidates = ["", "_bucket", "_sum", "_count"].into_iter();
    let family = candidates.find_map(|suffix| families.get(name.strip_suffix(suffix)?));
    family
        .unwrap_or_else(|| panic!("there is no {name}"))
        .0
        .clone()
}

#[track_caller]
fn items(value: &Value) -> &[Value] {
    value.as_array().expect("not a list")
}

#[track_caller]
fn text(value: &Value) -> &str {
    let text = value.as_str().filter(|text| !text.is_empty());
    text.expect("text is missing")
}
