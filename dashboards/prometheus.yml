# Any interval will do: a failover between two scrapes is still counted and timed.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: masterline
    static_configs:
      - targets: ["masterline:9479"]
