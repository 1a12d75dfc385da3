global:
  scrape_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: seawall
    static_configs:
      - targets: ["seawall:7411"]
