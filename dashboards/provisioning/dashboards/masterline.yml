# Put overview.json and failover.json in the folder named here.
apiVersion: 1
providers:
  - name: masterline
    folder: Masterline
    type: file
    options:
      path: /var/lib/grafana/dashboards/masterline
