apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS: [10.96.0.15]
clusterDomain: cluster.local
resolvConf: ""
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# The rest spares an emulated CPU, or allows for it.
enableServer: false
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {}
runtimeRequestTimeout: 10m
syncFrequency: 20s
