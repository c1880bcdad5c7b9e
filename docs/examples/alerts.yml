# Prometheus alert rules for the output of `ferryctl metrics`.
groups:
  - name: ferry
    rules:
      - alert: FerryStalled
        expr: max by (comm, uid, name) (ferry_comm_waiting_seconds) > 300
        labels:
          severity: critical
        annotations:
          summary: "Communicator {{ $labels.comm }} has made no progress for {{ $value | humanizeDuration }}"

      - alert: FerryFailed
        expr: max by (comm, uid, name) (ferry_comm_failed) == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Communicator {{ $labels.comm }} has failed, and its job has not ended"

      # A single scrape can miss a culprit, which must not start the 10 minutes again.
      - alert: FerrySlowRank
        expr: max by (culprit) (max_over_time(ferry_comm_lost_ratio{verdict="slow"}[3m])) > 0.03
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A rank on {{ $labels.culprit }} costs its job {{ $value | humanizePercentage }} of the time"

      - alert: FerrySlowLink
        expr: max by (culprit) (max_over_time(ferry_comm_lost_ratio{verdict="slow_link"}[3m])) > 0.03
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A link of {{ $labels.culprit }} costs its job {{ $value | humanizePercentage }} of the time"

      - alert: FerryNicDown
        expr: ferry_nic_up == 0 and ferry_nic_put_bytes_total > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "NIC {{ $labels.nic }} of {{ $labels.instance }} has carried traffic, and is down"
