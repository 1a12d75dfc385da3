# seawall with Prometheus and Grafana. Add your app as a service like this one:
#
#   app:
#     build: path/to/app
#     environment: { OPENAI_BASE_URL: "http://seawall:7410/openai/v1" }
#     depends_on: { seawall: { condition: service_healthy } }
name: seawall

services:
  seawall:
    build: ../..
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s # Docker's 10 seconds would cut seawall's 25 short
    environment: [SEAWALL_ADMIN_TOKEN] # without it, the admin port shows only metrics and health
    ports: ["127.0.0.1:7410:7410", "127.0.0.1:7411:7411"]
    volumes:
      - ./policy:/etc/seawall:ro # the folder, so that edits are seen
      - store:/var/lib/seawall

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../charts/seawall/files/rules.yaml:/etc/prometheus/rules.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/seawall.json
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../../charts/seawall/files/dashboard.json:/etc/grafana/dashboards/seawall.json:ro

volumes:
  store:
