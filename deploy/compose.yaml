name: verirow

services:
  verirow:
    build: ..
    environment:
      VERIROW_MODEL: ${VERIROW_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      VERIROW_TENANTS: /etc/verirow/tenants.toml
      VERIROW_SHARED_STATE: redis://valkey:6379
      VERIROW_METRICS_PORT: "9100"
      VERIROW_LOG_FORMAT: json
      HF_TOKEN:
    ports: ["8000:8000"]
    networks: [default, state]
    depends_on: [valkey]
    volumes:
      - models:/models
      # The folder, since an editor replaces the file and a mounted file would stay the old one.
      - ./tenants:/etc/verirow:ro
    # Longer than --shutdown-grace.
    stop_grace_period: 40s
    restart: unless-stopped

  # It has no password, because only the server is on its network.
  valkey:
    image: docker.io/valkey/valkey:9
    command: [valkey-server, --appendonly, "yes"]
    networks: [state]
    volumes:
      - valkey:/data
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/verirow.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana:/etc/grafana/provisioning:ro
    restart: unless-stopped

networks:
  state: { internal: true }

volumes:
  models:
  valkey:
  prometheus:
