<component name="ProjectRunConfigurationManager">
  <configuration default="false" name="distdebug" type="PythonConfigurationType" factoryName="Python">
    <module name="project" />
    <option name="INTERPRETER_OPTIONS" value="" />
    <option name="PARENT_ENVS" value="true" />
    <envs>
      <env name="PYTHONUNBUFFERED" value="1" />
    </envs>
    <option name="SDK_HOME" value="" />
    <option name="WORKING_DIRECTORY" value="$PROJECT_DIR$" />
    <option name="IS_MODULE_SDK" value="true" />
    <option name="ADD_CONTENT_ROOTS" value="true" />
    <option name="ADD_SOURCE_ROOTS" value="true" />
    <option name="SCRIPT_NAME" value="distdebug" />
    <option name="PARAMETERS" value="run -n 3 --keep-timeouts --log-dir logs --show-ranks 2 train.py --name &quot;a b&quot;" />
    <option name="SHOW_COMMAND_LINE" value="false" />
    <option name="EMULATE_TERMINAL" value="false" />
    <option name="MODULE_MODE" value="true" />
    <option name="REDIRECT_INPUT" value="false" />
    <option name="INPUT_FILE" value="" />
    <method v="2" />
  </configuration>
</component>
<!-- Written by distdebug init; format 1, checksum 579d81b028d22fb3 -->
