<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars that Join.java needs. Maven only fetches them, and Java runs that file as it is. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>benchmarks</groupId>
  <artifactId>streams</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-streams</artifactId>
      <version>4.3.1</version>
    </dependency>
  </dependencies>
</project>
