<!-- The jars of an Apache Kafka broker. programs.py gives kafka.version. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>bandit-worker</groupId>
  <artifactId>sandbox</artifactId>
  <version>1</version>
  <properties><outputDirectory>jars</outputDirectory></properties>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>${kafka.version}</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-api</artifactId><version>2.0.17</version></dependency>
    <dependency><groupId>org.apache.logging.log4j</groupId><artifactId>log4j-slf4j2-impl</artifactId><version>2.25.3</version></dependency>
    <dependency><groupId>org.apache.logging.log4j</groupId><artifactId>log4j-core</artifactId><version>2.25.3</version></dependency>
  </dependencies>
</project>
