"""The dashboards, the alerts, the chart's schema and the table of metrics, written from the code."""
