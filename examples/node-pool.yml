# sluice cluster node-pool set CLUSTER -f node-pool.yml [--base-machine-deployment md-0]
name: md-1
replicas: 3
labels:
  team: payments
  example.com/tier: gold

# The rest counts only when the pool is created. With a base, all of it is optional.
workerClass: tkg-worker
tkrResolver: os-name=ubuntu,os-arch=amd64
az: rack-2
vsphere:
  numCPUs: 8
  memoryMiB: 32768
  diskGiB: 80
  datastore: /dc0/datastore/fast
