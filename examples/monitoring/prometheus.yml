# Scrapes a seawall on this machine, and sends its alerts to a local Alertmanager.
global:
  scrape_interval: 15s

rule_files:
  - ../../charts/seawall/files/rules.yaml

scrape_configs:
  - job_name: seawall # the rules look for a name that ends in "seawall"
    static_configs:
      - targets: ["127.0.0.1:7411"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
