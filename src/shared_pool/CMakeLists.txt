target_sources(kvtier PRIVATE attach.cc server_tenancy.cc)
