apiVersion: 1
providers:
  - { name: verirow, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
