# A deployment to try failovers on:
#   export REDIS_PASSWORD=choose-one
#   docker compose up -d
#   redis-cli -p 6479 -a "$REDIS_PASSWORD" -r -1 -i 0.1 INCR n
#   docker compose kill redis-1
#
# Nodes have fixed addresses: a stopped container's name does not resolve, which stalls Sentinel.

x-password: &password ${REDIS_PASSWORD:?choose a password}

x-redis: &redis
  image: redis:8
  user: redis
  entrypoint: [sh, /start-redis]
  environment:
    PASSWORD: *password
    FIRST_MASTER: 172.29.64.11
  volumes:
    - ./start-redis:/start-redis:ro

services:
  redis-1:
    <<: *redis
    command: [master]
    networks: { default: { ipv4_address: 172.29.64.11 } }
  redis-2:
    <<: *redis
    command: [replica]
    networks: { default: { ipv4_address: 172.29.64.12 } }
  redis-3:
    <<: *redis
    command: [replica]
    networks: { default: { ipv4_address: 172.29.64.13 } }
  sentinel-1:
    <<: *redis
    command: [sentinel]
    networks: { default: { ipv4_address: 172.29.64.21 } }
  sentinel-2:
    <<: *redis
    command: [sentinel]
    networks: { default: { ipv4_address: 172.29.64.22 } }
  sentinel-3:
    <<: *redis
    command: [sentinel]
    networks: { default: { ipv4_address: 172.29.64.23 } }

  masterline:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    read_only: true
    environment:
      MASTERLINE_SENTINEL: 172.29.64.21:26379,172.29.64.22:26379,172.29.64.23:26379
      MASTERLINE_MASTER: mymaster
      MASTERLINE_LISTEN: 0.0.0.0:6479
      MASTERLINE_ADMIN: 0.0.0.0:9479
      MASTERLINE_REDIS_PASSWORD: *password
      MASTERLINE_SENTINEL_PASSWORD: *password
    ports: ["127.0.0.1:6479:6479", "127.0.0.1:9479:9479"]
    networks: { default: { ipv4_address: 172.29.64.31 } }

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../../dashboards/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
    networks: { default: { ipv4_address: 172.29.64.32 } }

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: *password
    volumes:
      - ../../dashboards/provisioning:/etc/grafana/provisioning:ro
      - ../../dashboards:/var/lib/grafana/dashboards/masterline:ro
    ports: ["127.0.0.1:3000:3000"]
    networks: { default: { ipv4_address: 172.29.64.33 } }

networks:
  default:
    ipam:
      config: [{ subnet: 172.29.64.0/24 }]
