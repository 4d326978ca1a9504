<?xml version="1.0" encoding="UTF-8"?>
<!-- Apicurio's serializers. scripts/setup sets the version, and fetches the registry itself. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>kdedup</groupId>
  <artifactId>test-apicurio</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>io.apicurio</groupId>
      <artifactId>apicurio-registry-serdes-avro-serde</artifactId>
      <version>${apicurio.version}</version>
    </dependency>
    <dependency>
      <groupId>io.apicurio</groupId>
      <artifactId>apicurio-registry-serdes-protobuf-serde</artifactId>
      <version>${apicurio.version}</version>
    </dependency>
  </dependencies>
</project>
