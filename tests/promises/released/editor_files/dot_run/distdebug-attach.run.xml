<component name="ProjectRunConfigurationManager">
  <configuration default="false" name="distdebug attach" type="PythonDapAttachConfiguration">
    <option name="localRoot" value="$PROJECT_DIR$" />
    <option name="remoteAddress" value="127.0.0.1:5678" />
    <option name="remoteRoot" value="$PROJECT_DIR$" />
    <method v="2" />
  </configuration>
</component>
<!-- Written by distdebug init; format 1, checksum 81b75cc04d2b0944 -->
