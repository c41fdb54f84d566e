# Apply rbac.yaml first. Replace the image, and sluice.example.com, which must resolve to nodes of this cluster.
#
# Agents are outside the pod network. They come in by a node port, since the proxy behind route.yaml would
# undo the small TCP segments that keep them connected through a bad MTU.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
  namespace: sluice
spec:
  type: NodePort
  selector:
    app.kubernetes.io/name: sluice-coordinator
  ports:
    - name: https
      port: 30443
      nodePort: 30443
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
  namespace: sluice
spec:
  # SQLite has one writer.
  replicas: 1
  serviceName: coordinator
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice-coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice-coordinator
    spec:
      serviceAccountName: coordinator
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        # OpenShift chooses the user and the fsGroup. Elsewhere, add `fsGroup: 65532`.
        # Without this policy, every start would open the CA's key to that group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: coordinator
          image: registry.example.com/sluice
          args:
            - coordinator
            - --state-dir=/var/lib/sluice/coordinator
            # It listens on the node port's number, so that admin.toml is right outside the cluster too.
            - --listen=[::]:30443
            - --advertise=sluice.example.com
            - --advertise=localhost
          env:
            # This lets `oc exec ... -- sluice` reach the coordinator.
            - name: SLUICE_CONTEXT
              value: /var/lib/sluice/coordinator/admin.toml
          ports:
            - name: https
              containerPort: 30443
          readinessProbe:
            tcpSocket:
              port: https
            periodSeconds: 5
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/sluice
            # SQLite keeps its temporary files here.
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
