# This Route is another way in than the node port. Set its host, and give the coordinator --advertise with that name.
# Clients then use https://HOST:443.
#
# The router ends TCP, which undoes the small segments that keep agents connected through a bad MTU.
apiVersion: route.openshift.io/v1
kind: Route
metadata:
  name: coordinator
  namespace: sluice
  annotations:
    # A long poll is silent for 30 seconds.
    haproxy.router.openshift.io/timeout: 2m
spec:
  host: sluice.apps.example.com
  to:
    kind: Service
    name: coordinator
  port:
    targetPort: https
  tls:
    # The coordinator checks client certificates, so TLS must reach it.
    termination: passthrough
